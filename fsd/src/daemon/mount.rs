//! The life of a mount: checking, mounting, serving, and merging everything at the end.

use std::cell::Cell;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use plaitfs::cli::{self, invalid};
use plaitfs::control::{read_line, to_line};
use plaitfs::launch::Greeting;
use plaitfs::locate::{MountInfo, mounted_at};
use plaitfs::places::Places;
use plaitfs::report::RankReport;
use plaitfs::{profile, survey};
use plaitfs_config::Config;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::fs::Fs;
use crate::network::RankCard;
use crate::rank::{Rank, Setup, aside};
use crate::{control, fuse, metrics, process};

const TICK: Duration = Duration::from_secs(1);
/// How long `mount` waits for a dead rank's records to be merged. After that it happens in the background.
const RECOVERY_WAIT: Duration = Duration::from_secs(10);
const RECOVERY_PAUSE: Duration = Duration::from_secs(2);
/// After a signal, programs that had it too get this long to write their last words and close.
const LAST_WORDS: Duration = Duration::from_secs(3);
/// For the last merge, when nobody has set a limit.
const STOP_TIME: Duration = Duration::from_secs(600);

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
    endings: mpsc::Receiver<Ending>,
    /// Ends when the kernel has let go of the mount.
    session: oneshot::Receiver<()>,
}

pub async fn within<T>(limit: Duration, merging: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        Error::new(
            Errno::TIMEDOUT,
            format!("not merged after {}", humantime::format_duration(limit)),
        )
    };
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
    let told = to_line(&card).and_then(|line| Ok(std::io::stdout().write_all(&line)?));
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

fn check_fuse() -> Result<()> {
    // An ordinary user need not be able to open it, since `fusermount3` does.
    let missing =
        || "cannot find /dev/fuse (load the fuse module, or give the container the device)";
    std::fs::metadata("/dev/fuse").map(drop).context(missing)
}

/// Clears a mount whose daemon is dead, and refuses any other.
fn check_mountpoint(mountpoint: &Path) -> Result<()> {
    while let Some(kind) = mounted_at(mountpoint)? {
        let dead = rustix::fs::statfs(mountpoint)
            .is_err_and(|errno| matches!(errno, Errno::NOTCONN | Errno::CONNABORTED));
        if !kind.starts_with("fuse") || !dead {
            return Err(invalid(format!(
                "the mountpoint {mountpoint:?} is in use by a {kind} mount; unmount that, or choose another"
            )));
        }
        fuse::unmount(mountpoint, true)?;
    }
    if mountpoint.exists() && !mountpoint.is_dir() {
        return Err(invalid(format!("the mountpoint {mountpoint:?} is not a directory")));
    }
    Ok(())
}

async fn start(
    arguments: &cli::Mount,
    manner: Manner,
    Greeting { number }: Greeting,
) -> Result<Running> {
    let config = arguments.config()?;
    let places = Places::new(&config, number)?;
    let mountpoint = &places.mountpoint;
    check_fuse()?;
    check_mountpoint(mountpoint)?;
    let backing = Backing::create(&places.backing)?;
    let journal_dir = places.journal_dir(backing.id())?;
    let metrics = metrics::bind(&config).await?;
    std::env::set_current_dir("/")?;
    if number.is_some() {
        process::unpin();
    }
    let setup = Setup {
        config: &config,
        backing,
        journal_dir: Some(&journal_dir),
        mountpoint: Some(mountpoint.clone()),
        number,
        alone_among: None,
    };
    let rank = Rank::start(setup).await.map_err(|error| match error.errno() {
        // The journal's lock outlasts the mount by the time of the last merge, which `plait run` waits for.
        Errno::BUSY if manner.leased && is_leaving(&journal_dir) => {
            Error::new(Errno::INPROGRESS, error.to_string())
        }
        _ => error,
    })?;
    let recovering = rank.clone();
    let recovery = spawn_local(async move {
        while recovering.recover().await.is_err() {
            sleep(RECOVERY_PAUSE).await;
        }
    });
    // So that what a dead rank had taken is there for the first reader.
    let _ = timeout(RECOVERY_WAIT, rank.engine.command(Command::SyncRecovered)).await;

    let mounting = || {
        let socket = control::bind(&journal_dir)?;
        let builder = std::os::unix::fs::DirBuilderExt::mode(
            std::fs::DirBuilder::new().recursive(true),
            0o755,
        )
        .create(mountpoint);
        builder.context(|| format!("cannot create the mountpoint {mountpoint:?}"))?;
        let info = MountInfo {
            backing: places.backing.clone(),
            mountpoint: mountpoint.clone(),
            journal_dir: journal_dir.clone(),
            path: "".into(),
        };
        let site_wide = config.allow_other && rustix::process::geteuid().is_root();
        let fs = Arc::new(Fs::new(
            rank.card.rank,
            rank.backing.clone(),
            rank.journal.clone(),
            rank.engine.clone(),
            config.files.clone(),
            info,
            site_wide,
        )?);
        Ok((socket, fuse::mount(fs.clone(), &places.backing, mountpoint, config.allow_other)?, fs))
    };
    let (socket, session, fs) = match mounting() {
        Ok(parts) => parts,
        Err(error) => {
            recovery.abort();
            let _ = within(RECOVERY_WAIT, rank.stop()).await;
            return Err(error);
        }
    };
    process::start_logging(&config.log_level);
    let (sender, endings) = mpsc::channel(1);
    let mounted = Rc::new(Mounted {
        rank,
        fs,
        places,
        manner,
        leases: Cell::new(0),
        leaving: Cell::new(false),
        endings: sender,
    });
    spawn_local(control::serve(socket, mounted.clone()));
    metrics
        .into_iter()
        .for_each(|listener| drop(spawn_local(metrics::serve(listener, mounted.clone()))));
    Ok(Running { mounted, config, endings, session })
}

/// A daemon removes its control socket when its mount has gone.
fn is_leaving(journal_dir: &Path) -> bool {
    plaitfs::control::at_socket(journal_dir, |socket| socket.try_exists())
        .is_ok_and(|exists| !exists)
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
        let mut ending = Ending { limit: STOP_TIME, reply: None };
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
                        ending = timeout(LAST_WORDS, self.endings.recv()).await.ok().flatten().unwrap_or(ending);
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
            outcome = outcome.and(profile::save(&rank.backing, &mounted.report().await));
        }
        if let Some(reply) = ending.reply {
            let (passing, passed) = oneshot::channel();
            let _ = reply.send((outcome.clone(), passing));
            let _ = timeout(LAST_WORDS, passed).await;
        }
        outcome
    }
}

impl Mounted {
    pub async fn report(&self) -> RankReport {
        let mut report = self.rank.report().await;
        report.counters.journal_ns = self.fs.journal_time();
        report
    }
}

async fn keep_house(mounted: Rc<Mounted>) {
    let rank = &mounted.rank;
    let (mut work, mut quiet_ticks) = (Default::default(), 0);
    for tick in 1.. {
        sleep(TICK).await;
        let mut outcome = rank.update_catalog().await;
        mounted.fs.drop_idle_history();
        if mounted.fs.has_readers() {
            let fs = mounted.fs.clone();
            let _ = tokio::task::spawn_blocking(move || fs.watch_readers()).await;
        }
        if tick % survey::HEARTBEAT.as_secs() == 0 {
            outcome = outcome
                .and(rank.beat().await)
                .and_then(|()| process::rotate_log(&rank.card.journal_dir));
        }
        let now = (rank.journal.usage(), rank.engine.status().await.counters);
        quiet_ticks = if std::mem::replace(&mut work, now) == now { quiet_ticks + 1 } else { 0 };
        if quiet_ticks == 2 {
            rank.journal.trim();
            process::release_memory();
        }
        if let Err(error) = outcome {
            tracing::warn!("{error}");
        }
        // The `plait run` that started the mount died before it took its lease.
        if mounted.manner.leased && mounted.leases.get() == 0 && tick > RECOVERY_WAIT.as_secs() {
            control::abandon(&mounted).await;
        }
    }
}
