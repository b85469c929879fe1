//! `plait log`.

use std::io::{self, BufWriter, IsTerminal};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::ProgressBar;
use plaitfs_engine::Result;
use plaitfs_engine::history::{History, Query, Source, Span};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::print::{Printer, Style};
use super::time;
use crate::locate::main_file;

const FOLLOW_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(clap::Args)]
pub struct Log {
    /// A file on a mount, or in the backing
    file: PathBuf,
    /// Only the records of these jobs, such as 4711 or 4700-4799
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = numbers)]
    job: Vec<RangeInclusive<u32>>,
    /// Only the records of these tasks, such as 7 or 0-3,8
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = numbers)]
    task: Vec<RangeInclusive<u32>>,
    /// Only the records of the ranks whose ids start like this
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = rank_prefix)]
    rank: Vec<(u128, u32)>,
    /// Only the records from these hosts
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    host: Vec<String>,
    /// Only records from this time on: '2031-05-04 12:30', 12:30, @1935664200, '5min ago'
    #[arg(long, value_name = "TIME", value_parser = time::parse, allow_hyphen_values = true)]
    since: Option<i64>,
    /// Only records from before this time
    #[arg(long, value_name = "TIME", value_parser = time::parse, allow_hyphen_values = true)]
    until: Option<i64>,
    /// Only records that were merged after newer ones
    #[arg(long)]
    late: bool,
    /// Only the last N of the records that the other options choose
    #[arg(long, short = 'n', value_name = "N")]
    last: Option<u64>,
    /// Print only the bytes
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    /// Print one JSON object a line for each record
    #[arg(long)]
    json: bool,
    /// Keep printing records as they are merged
    #[arg(long, short)]
    follow: bool,
}

fn numbers(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|number| number.trim().parse()) {
        [Ok(first), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err("give a number, or the first and last of a range, as in 0-3"),
    }
}

/// The value of the leading digits, and the number of bits after them.
fn rank_prefix(text: &str) -> Result<(u128, u32), &'static str> {
    let digits = Some(text).filter(|text| text.len() <= 32 && !text.starts_with('+'));
    let value = digits.and_then(|digits| u128::from_str_radix(digits, 16).ok());
    let value =
        value.ok_or("give the first hex digits of a rank's id, as `plait log` shows them")?;
    Ok((value, 128 - 4 * text.len() as u32))
}

impl Log {
    pub fn run(self) -> Result<ExitCode> {
        match self.print() {
            Err(error) if error.errno() != Errno::PIPE => Err(error),
            _ => Ok(ExitCode::SUCCESS),
        }
    }

    fn print(&self) -> Result<()> {
        let style = match (self.raw, self.json) {
            (true, _) => Style::Raw,
            (_, true) => Style::Json,
            _ => Style::Lines,
        };
        let out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        let mut printer = Printer::new(out, style, io::stdout().is_terminal());
        let mut history = super::open(&self.file, super::catalog_dir().as_deref())?;
        let mut shown = self.print_from(0, self.unwanted(&history)?, &history, &mut printer)?;
        while self.follow && pause_unless_closed() {
            let later =
                main_file(&self.file).and_then(|main| history.reopen(main.backing, &main.path));
            let later = match later {
                // Between the two steps of a rotation.
                Err(error) if error.is_missing() => continue,
                later => later?,
            };
            let kept = later.kept_from(&history);
            if kept < shown {
                eprintln!("plait: {:?} was truncated or replaced", self.file);
            }
            history = later;
            shown = self.print_from(shown.min(kept), 0, &history, &mut printer)?;
        }
        Ok(())
    }

    fn query(&self, offset: u64, history: &History) -> Query {
        let times = (self.since.is_some() || self.until.is_some())
            .then(|| self.since.unwrap_or(i64::MIN)..self.until.unwrap_or(i64::MAX));
        Query { offsets: offset..history.len(), times }
    }

    /// How many of the chosen records come before the last ones.
    fn unwanted(&self, history: &History) -> Result<u64> {
        let (Some(last), mut count) = (self.last, 0_u64) else { return Ok(0) };
        history.walk(&self.query(0, history), |span| {
            count += u64::from(self.wants(&span));
            Ok(())
        })?;
        Ok(count.saturating_sub(last))
    }

    /// Leaves out the first `skip` of the chosen records. Returns the offset that it has reached.
    fn print_from(
        &self,
        offset: u64,
        mut skip: u64,
        history: &History,
        printer: &mut Printer<impl io::Write>,
    ) -> Result<u64> {
        // A bar would garble a pager, or the records themselves.
        let to_file = rustix::fs::fstat(io::stdout())
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file());
        let wants_bar = to_file && !self.follow;
        let bar =
            if wants_bar { super::progress_bar(history.len()) } else { ProgressBar::hidden() };
        let (mut contents, mut drawn) = (history.contents(), offset);
        let reached = history.walk(&self.query(offset, history), |span| {
            if span.offset > drawn + (1 << 20) {
                drawn = span.offset;
                bar.set_position(drawn);
            }
            match self.wants(&span) {
                true if skip == 0 => return printer.print(&span, &mut contents),
                is_chosen => skip -= u64::from(is_chosen),
            }
            Ok(())
        })?;
        printer.flush()?;
        Ok(reached)
    }

    fn wants(&self, span: &Span<'_>) -> bool {
        fn any<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(matches)
        }
        let Source::Appended(record) = span.source else {
            return self.job.is_empty()
                && self.task.is_empty()
                && self.rank.is_empty()
                && self.host.is_empty()
                && !self.late;
        };
        let host = &record.origin.host;
        let names = [host.as_str(), host.split('.').next().unwrap_or_default()];
        let within = |ranges: &[RangeInclusive<u32>], number: Option<u32>| {
            any(ranges, |range| number.is_some_and(|number| range.contains(&number)))
        };
        within(&self.job, record.author.writer.job)
            && within(&self.task, record.author.writer.task)
            && any(&self.rank, |(digits, bits)| record.origin.rank.0 >> bits == *digits)
            && any(&self.host, |host| names.iter().any(|name| name.eq_ignore_ascii_case(host)))
            && (record.author.late || !self.late)
    }
}

/// Waits a moment, and says whether anybody still reads standard output.
fn pause_unless_closed() -> bool {
    let stdout = io::stdout();
    poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&FOLLOW_INTERVAL)) != Ok(1)
}
