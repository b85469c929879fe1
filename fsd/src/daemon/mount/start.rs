//! Checks the node, starts a rank, and mounts it. A failure leaves nothing mounted.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use plaitfs::cli::{self, invalid};
use plaitfs::launch::Greeting;
use plaitfs::locate::{MountInfo, mounted_at};
use plaitfs::places::Places;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::backing::group::Audience;
use plaitfs_engine::journal::JournalDir;
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::{Manner, Mounted, RECOVERY_WAIT, Running, within};
use crate::fs::Fs;
use crate::rank::{News, Rank, Setup, apart};
use crate::{control, fuse, metrics, orphans, process, unmounted};

const RECOVERY_PAUSE: Duration = Duration::from_secs(2);

fn check_fuse() -> Result<()> {
    // An ordinary user need not be able to open it, since `fusermount3` does.
    let missing =
        || "cannot find /dev/fuse (load the fuse module, or give the container the device)";
    std::fs::metadata("/dev/fuse").map(drop).context(missing)
}

/// Names the causes that the kernel and `fusermount3` report only as a lack of permission.
fn explain_failed_mount(error: Error) -> Error {
    if let Err(cause) = std::fs::File::options().read(true).write(true).open("/dev/fuse") {
        let message = format!("cannot open /dev/fuse: {cause}; `plait doctor` says what to do");
        return Error::new(error.errno(), message);
    }
    // Where root has no id, `fusermount3` cannot become root.
    let has_root = |map: String| map.lines().any(|line| line.trim_start().starts_with("0 "));
    if std::fs::read_to_string("/proc/self/uid_map").map_or(true, has_root) {
        return error;
    }
    let advice = "a user cannot mount inside a user namespace, so give any `plait run` around this \
        command a mountpoint";
    Error::new(error.errno(), format!("{}; {advice}", error.to_string().trim_end()))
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

pub(super) async fn start(
    arguments: &cli::Mount,
    manner: Manner,
    Greeting { number }: Greeting,
) -> Result<Running> {
    let config = arguments.config()?;
    let places =
        if manner.leased { Places::for_run(&config)? } else { Places::new(&config, number)? };
    let mountpoint = &places.mountpoint;
    check_fuse()?;
    check_mountpoint(mountpoint)?;
    let backing = Backing::create_under(&places.backing, process::users_umask())?;
    if config.allow_other && backing.audience() != Audience::User {
        return Err(invalid("a group's backing cannot have allow_other; each member mounts it"));
    }
    let purge = backing.mend()?.inspect(|purge| cli::warn(purge));
    let backing = unmounted::at_home(backing)?;
    let journal_dir = places.journal_dir(&backing)?;
    wait_for_recovery(&journal_dir).await;
    let metrics = metrics::bind(&config).await?;
    std::env::set_current_dir("/")?;
    if number.is_some() {
        process::unpin();
    }
    let setup = Setup {
        config: &config,
        backing,
        journal_dir: Some(&journal_dir),
        mountpoint: Some(places.shown_at().into()),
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
    // In the foreground, standard error is the log.
    if let Some(purge) = purge.filter(|_| !manner.foreground) {
        rank.tell(News::Purged(purge));
    }
    let recovering = rank.clone();
    let recovery = spawn_local(async move {
        while recovering.recover().await.is_err() {
            sleep(RECOVERY_PAUSE).await;
        }
    });
    // So that what a dead rank had taken is there for the first reader.
    let (settings, backing, own) = (config.clone(), rank.backing.clone(), journal_dir.clone());
    let teller = rank.clone();
    let orphans = spawn_local(async move {
        let outcomes = apart(move || Ok(orphans::merge(&settings, &backing, &own))).await;
        outcomes.into_iter().flatten().for_each(|outcome| teller.tell(News::Orphan(outcome)));
    });
    let recovered = async { tokio::join!(rank.engine.command(Command::SyncRecovered), orphans) };
    let _ = timeout(RECOVERY_WAIT, recovered).await;

    let temporary = places.in_place || manner.leased && !mountpoint.exists();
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
            temporary,
        };
        let site_wide = config.allow_other && rustix::process::geteuid().is_root();
        let fs = Arc::new(Fs::new(
            rank.card.rank,
            rank.backing.clone(),
            rank.journal.clone(),
            rank.engine.clone(),
            &config,
            info,
            site_wide,
        )?);
        // A failure drops a runtime, which tokio forbids on a thread that is running one.
        let mount = || fuse::mount(fs.clone(), &places.backing, mountpoint, config.allow_other);
        let session =
            std::thread::scope(|scope| scope.spawn(mount).join().expect("a panic aborts"));
        Ok((socket, session.map_err(explain_failed_mount)?, fs))
    };
    let (socket, session, fs) = match mounting() {
        Ok(parts) => parts,
        Err(error) => {
            recovery.abort();
            if temporary {
                let _ = std::fs::remove_dir(mountpoint);
            }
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
    Ok(Running { mounted, config, temporary, endings, session })
}

/// Another mount may be having this journal merged. That leaves the dead daemon's socket, unanswered.
async fn wait_for_recovery(journal_dir: &Path) {
    let is_being_merged = || {
        let called =
            plaitfs::control::at_socket(journal_dir, std::os::unix::net::UnixStream::connect);
        called.is_err_and(|error| error.errno() == Errno::CONNREFUSED)
            && JournalDir::is_locked(journal_dir) == Ok(true)
    };
    let waiting = async {
        while is_being_merged() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    let _ = timeout(6 * RECOVERY_WAIT, waiting).await;
}

/// A daemon removes its control socket when its mount has gone.
fn is_leaving(journal_dir: &Path) -> bool {
    plaitfs::control::at_socket(journal_dir, |socket| socket.try_exists())
        .is_ok_and(|exists| !exists)
}
