//! `plait work`: runs a command for each line of a queue, at least once, however many workers die.
//!
//! It is an ordinary program on a mount. Workers agree through appends to one file, the ledger.

mod book;
mod commands;
mod ledger;
mod queue;
mod worker;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, value_parser};
use plaitfs_config::parse_duration;
use plaitfs_engine::{Context, Result};
use rustix::io::Errno;

use self::book::{Book, Counts};
use self::ledger::Reader;
use self::queue::Queue;
use self::worker::Worker;
use crate::cli::print;
use crate::locate::{mount_info, on_mount};
use crate::text::{titled, to_json};

#[derive(Args)]
pub struct Work {
    /// A file with a line for each piece of work. It is not changed
    queue: PathBuf,
    /// How many commands to run at once
    #[arg(short, long, value_name = "N", default_value = "1")]
    #[arg(value_parser = value_parser!(u16).range(1..=4096))]
    jobs: u16,
    /// Give a line up when its command has failed this often
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..))]
    tries: u32,
    /// Let others take this worker's lines after it has been silent for so long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_lease)]
    lease: Duration,
    /// The file, on a mount, in which workers keep track [default: QUEUE.work]
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
    /// A directory on a further mount that commands append to. The mounts of the ledger and of the working
    /// directory need not be named
    #[arg(long, value_name = "DIR")]
    sync: Vec<PathBuf>,
    /// Run nothing; count the lines that are done, running, failed and waiting. It needs no mount
    #[arg(long, conflicts_with_all = ["command", "jobs", "tries", "lease", "sync"])]
    status: bool,
    /// Print the status as JSON
    #[arg(long, requires = "status", conflicts_with = "command")]
    json: bool,
    /// The command and its arguments, after `--`. The line is added as one more
    #[arg(last = true, required_unless_present = "status")]
    command: Vec<OsString>,
}

fn parse_lease(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60);
    let lease = Some(parse_duration(text)?).filter(|lease| allowed.contains(lease));
    lease.ok_or_else(|| "a lease is from 1s to 24h".into())
}

fn summary(Counts { done, running, failed, waiting }: Counts) -> String {
    format!("{done} done, {running} running, {failed} failed, {waiting} waiting")
}

impl Work {
    pub fn run(self) -> Result<ExitCode> {
        if self.status {
            return self.show().map(|()| ExitCode::SUCCESS);
        }
        Worker::new(&self, self.mounts()?)?.run()
    }

    fn ledger(&self) -> PathBuf {
        self.ledger.clone().unwrap_or_else(|| self.queue.with_added_extension("work"))
    }

    /// They are held from the start, so that a rank that dies and is mounted again fails the sync.
    fn mounts(&self) -> Result<Vec<File>> {
        let (here, ledger) = (Path::new("."), self.ledger());
        let home = ledger.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(here);
        let mut dirs = Vec::new();
        for dir in [home].into_iter().chain(self.sync.iter().map(PathBuf::as_path)) {
            dirs.push((on_mount(dir)?.mountpoint, dir));
        }
        dirs.extend(mount_info(here)?.map(|info| (info.mountpoint, here)));
        dirs.sort();
        dirs.dedup_by(|one, other| one.0 == other.0);
        // A file would sync only itself.
        let open =
            |dir: &Path| File::open(dir.join(".")).context(|| format!("cannot open {dir:?}"));
        dirs.iter().map(|(_, dir)| open(dir)).collect()
    }

    fn show(&self) -> Result<()> {
        let mut book = Book::new(0);
        book.set_lines(Queue::at(&self.queue).read_if_changed()?.unwrap_or_default());
        match Reader::open(&self.ledger()) {
            Err(error) if error.errno() == Errno::NOENT => {}
            reader => reader?.glance(|entry| _ = book.apply(entry))?,
        }
        let now = jiff::Timestamp::now().as_second();
        let orphans = book.orphans(|_, it| now - it.wrote > it.lease.as_secs() as i64).count();
        let mut counts = book.counts();
        (counts.running, counts.waiting) = (counts.running - orphans, counts.waiting + orphans);
        if self.json {
            let mut status = serde_json::json!(counts);
            status["failures"] = serde_json::json!(book.failures().collect::<Vec<_>>());
            return print(to_json(&status)?);
        }
        print(format_args!("{}\n", summary(counts)))?;
        if counts.failed > 0 {
            let rows = book.failures();
            let rows =
                rows.map(|it| vec![it.line.to_string(), it.tries.to_string(), it.how, it.text]);
            print(titled(&["LINE", "TRIES", "LAST END", "TEXT"], rows))?;
        }
        Ok(())
    }
}
