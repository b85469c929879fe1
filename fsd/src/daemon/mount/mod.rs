//! The life of a mount: shaking hands with its launcher, serving, and merging everything at the end.

mod housekeeping;
mod start;

use std::cell::Cell;
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use plaitfs::cli;
use plaitfs::control::{MERGE_TIME, read_line};
use plaitfs::launch::Greeting;
use plaitfs::places::Places;
use plaitfs::profile;
use plaitfs::report::RankReport;
use plaitfs::text::to_json;
use plaitfs_config::Config;
use plaitfs_engine::journal::JournalDir;
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Context, Error, Result, Watch};
use rustix::io::Errno;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::timeout;

use self::housekeeping::keep_house;
use self::start::start;
use crate::fs::Fs;
use crate::network::RankCard;
use crate::rank::{CATALOG, Rank, aside};
use crate::{fuse, process};

/// How long `mount` waits for a dead rank's records to be merged. After that it happens in the background.
const RECOVERY_WAIT: Duration = Duration::from_secs(10);
/// After a signal, programs that had it too get this long to write their last words and close.
const LAST_WORDS: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct Manner {
    pub handshake: bool,
    pub foreground: bool,
    /// The mount ends with the last `plait run` that uses it.
    pub leased: bool,
}

/// The mount is gone from its mountpoint, and the rank should stop.
pub struct Ending {
    pub limit: Duration,
    /// Gets the outcome, and must pass it on before dropping the second sender, which ends the process.
    pub reply: Option<oneshot::Sender<(Result<()>, oneshot::Sender<()>)>>,
}

pub struct Mounted {
    pub rank: Rc<Rank>,
    pub fs: Arc<Fs>,
    pub places: Places,
    pub manner: Manner,
    pub leases: Cell<usize>,
    /// An unmount is under way.
    pub leaving: Cell<bool>,
    pub endings: mpsc::Sender<Ending>,
}

struct Running {
    mounted: Rc<Mounted>,
    config: Config,
    /// The mountpoint goes with the mount.
    temporary: bool,
    endings: mpsc::Receiver<Ending>,
    /// Ends when the kernel has let go of the mount.
    session: oneshot::Receiver<()>,
}

pub async fn within<T>(limit: Duration, merging: impl Future<Output = Result<T>>) -> Result<T> {
    let span = humantime::format_duration(limit);
    let late = |_| Error::new(Errno::TIMEDOUT, format!("not merged after {span}"));
    timeout(limit, merging).await.map_err(late)?
}

pub async fn run(arguments: &cli::Mount, manner: Manner) -> Result<()> {
    let signals = [
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    ];
    if !manner.handshake {
        let running = start(arguments, manner, Greeting::default()).await?;
        return running.serve(signals, true).await;
    }
    let greeting = read_line(&mut std::io::stdin().lock())?.unwrap_or_default();
    let running = start(arguments, manner, greeting).await;
    let card = running.as_ref().map(|running| &running.mounted.rank.card);
    let told = to_json(&card).and_then(|line| Ok(std::io::stdout().write_all(line.as_bytes())?));
    // The launcher reports an error.
    let Ok(running) = running else { return Ok(()) };
    let cards = aside(|| read_line::<Vec<RankCard>>(&mut std::io::stdin().lock()))
        .await
        .ok()
        .flatten()
        .filter(|_| told.is_ok());
    let rank = &running.mounted.rank;
    let left = process::leave_launcher((!manner.foreground).then_some(&rank.card.journal_dir));
    let wanted = cards.is_some() && left.is_ok();
    for card in cards.into_iter().flatten().filter(|card| card.rank != rank.card.rank) {
        rank.network.iter().for_each(|network| _ = network.introduce(card.clone()));
    }
    running.serve(signals, wanted).await
}

impl Running {
    /// Serves until the mount ends; or, if it is not `wanted` after all, ends it at once.
    async fn serve(mut self, mut signals: [Signal; 3], wanted: bool) -> Result<()> {
        let mounted = self.mounted.clone();
        let (rank, places) = (&mounted.rank, &mounted.places);
        tracing::info!(
            "rank {} serves {:?} at {:?}",
            rank.card.rank,
            places.backing,
            places.mountpoint
        );
        rank.damage.iter().for_each(|damage| tracing::error!("{damage}"));
        if let Err(error) = process::notify_ready() {
            tracing::warn!("{error}");
        }
        let housekeeping = spawn_local(keep_house(mounted.clone()));
        let mut signalled = async || {
            drop(
                futures::future::select_all(
                    signals.iter_mut().map(|signal| Box::pin(signal.recv())),
                )
                .await,
            )
        };
        let mut ending = Ending { limit: MERGE_TIME, reply: None };
        let mut detach = !wanted;
        while !detach {
            tokio::select! {
                biased;
                Some(asked) = self.endings.recv() => {
                    ending = asked;
                    break;
                }
                () = signalled() => {
                    // A scheduler signals the whole job. Its commands may still have much to save.
                    detach = mounted.leases.get() == 0 && !mounted.leaving.get();
                    rank.engine.submit(Command::Sync(None), drop);
                }
                _ = &mut self.session => {
                    if mounted.leaving.get() {
                        let asked = timeout(LAST_WORDS, self.endings.recv()).await;
                        ending = asked.ok().flatten().unwrap_or(ending);
                    }
                    break;
                }
            }
        }
        mounted.leaving.set(true);
        let _ = plaitfs::control::at_socket(&rank.card.journal_dir, std::fs::remove_file);
        if detach {
            let mountpoint = places.mountpoint.clone();
            if let Err(error) = aside(move || fuse::unmount(&mountpoint, true)).await {
                tracing::warn!("{error}");
            }
        }
        // While the journal is still locked, so before the next daemon can want the directory. This also
        // detaches the copies of the mount that other namespaces hold.
        if self.temporary {
            let mountpoint = places.mountpoint.clone();
            let _ = timeout(LAST_WORDS, aside(move || Ok(std::fs::remove_dir(mountpoint)?))).await;
        }
        if !self.session.is_terminated() {
            let _ = timeout(LAST_WORDS, &mut self.session).await;
        }
        housekeeping.abort();

        let stopped = within(ending.limit, rank.stop()).await;
        let journal_dir = &rank.card.journal_dir;
        let mut outcome = stopped.context(|| {
            format!("unmounted, with the journal kept in {journal_dir:?} for `plait recover`")
        });
        if self.config.profile {
            let (backing, report) = (rank.backing.clone(), mounted.report().await);
            let saving = aside(move || profile::save(&backing, &report));
            outcome = outcome.and(within(LAST_WORDS.max(ending.limit), saving).await);
        }
        // Jobs put their ids in their mountpoints, so each would leave a directory on every node.
        let for_one_job = mounted.manner.leased && self.config.journal.dir.is_none();
        if for_one_job && outcome.is_ok() && process::log_is_routine(journal_dir) {
            let _ = JournalDir::remove(journal_dir, &[CATALOG, process::LOG]);
        }
        if let Some(reply) = ending.reply {
            let (passing, passed) = oneshot::channel();
            let _ = reply.send((outcome.clone(), passing));
            let _ = timeout(LAST_WORDS, passed).await;
        }
        outcome.and(rank.journal.losses.check(None, &Watch::default()))
    }
}

impl Mounted {
    pub async fn report(&self) -> RankReport {
        let mut report = self.rank.report().await;
        report.counters.journal_ns = self.fs.appends.journal_time();
        report
    }
}
