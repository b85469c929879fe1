//! Serves the control socket.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use plaitfs::control::{MAX_LINE, MERGE_TIME, Request, Response, at_socket, from_line};
use plaitfs::report::RankReport;
use plaitfs::text::to_json;
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Context, Error, Result, Watch, access};
use rustix::fs::{AtFlags, statat};
use rustix::io::Errno;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;

use crate::fuse;
use crate::mount::{Ending, Mounted, within};
use crate::rank::aside;

/// While this is kept, the process does not end.
type Reprieve = Option<oneshot::Sender<()>>;

pub fn bind(journal_dir: &Path) -> Result<UnixListener> {
    let bound = at_socket(journal_dir, |socket| {
        let _ = std::fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        std::fs::set_permissions(&socket, std::fs::Permissions::from_mode(0o600)).map(|()| listener)
    });
    bound.context(|| format!("cannot create the control socket in {journal_dir:?}"))
}

pub async fn serve(listener: UnixListener, mounted: Rc<Mounted>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::task::spawn_local(converse(stream, mounted.clone()))),
            Err(error) => {
                tracing::warn!("cannot accept a control connection: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn converse(stream: UnixStream, mounted: Rc<Mounted>) {
    let (mut stream, mut leased) = (BufReader::new(stream), None);
    loop {
        let mut line = Vec::new();
        if !matches!((&mut stream).take(MAX_LINE).read_until(b'\n', &mut line).await, Ok(1..)) {
            break;
        }
        let mut reprieve = None;
        let response =
            async { respond(&mounted, from_line(&line)?, &mut leased, &mut reprieve).await }.await;
        if stream.write_all(to_json(&response).unwrap_or_default().as_bytes()).await.is_err() {
            break;
        }
    }
    if leased.is_some() && end_lease(&mounted) {
        abandon(&mounted).await;
    }
}

/// Says whether the mount should now end.
fn end_lease(mounted: &Mounted) -> bool {
    mounted.leases.update(|count| count - 1);
    mounted.manner.leased && mounted.leases.get() == 0
}

/// Ends a mount whose last `plait run` was killed.
pub async fn abandon(mounted: &Mounted) {
    if let Err(error) = end(mounted, true, MERGE_TIME, &mut None).await {
        tracing::debug!("{error}");
    }
}

async fn respond(
    mounted: &Mounted,
    request: Request,
    leased: &mut Option<(Watch, u64)>,
    reprieve: &mut Reprieve,
) -> Result<Response> {
    let sync_all =
        async |limit| within(limit, mounted.rank.engine.command(Command::Sync(None))).await;
    let (losses, warnings) = (&mounted.rank.journal.losses, &mounted.fs.files.warnings);
    match request {
        Request::Status => {
            let report = RankReport { warnings: warnings.since(0), ..mounted.report().await };
            return Ok(Response::Status(Box::new(report)));
        }
        Request::Warnings => {
            let first = leased.as_ref().map_or(0, |(_, first)| *first);
            let apart = mounted.rank.network.as_ref().and_then(|network| network.refusal());
            return Ok(Response::Warnings(
                warnings.since(first).into_iter().chain(apart).collect(),
            ));
        }
        Request::Sync { file: None, timeout } => {
            sync_all(timeout).await.context(|| "cannot sync")?;
            losses.check(None, &losses.watch())?;
        }
        Request::Sync { file: Some(file), timeout } => {
            within(timeout, sync_file(mounted, file.clone()))
                .await
                .context(|| format!("cannot sync {file:?}"))?;
        }
        Request::Unmount { timeout } => {
            let started = Instant::now();
            sync_all(timeout).await.context(|| "still mounted, with the journal kept")?;
            end(mounted, false, timeout.saturating_sub(started.elapsed()), reprieve).await?;
            losses
                .check(None, &Watch::default())
                .context(|| "unmounted, but not all was merged")?;
        }
        Request::Lease if mounted.leaving.get() => return Err(leaving()),
        Request::Lease if leased.is_some() => {}
        Request::Lease => {
            *leased = Some((losses.watch(), warnings.next()));
            mounted.leases.update(|count| count + 1)
        }
        Request::Release { timeout } => {
            let lease = leased.take();
            if lease.is_some() && end_lease(mounted) {
                end(mounted, true, timeout, reprieve).await?;
            } else {
                sync_all(timeout).await?;
            }
            losses.check(None, &lease.map_or_else(|| losses.watch(), |(watch, _)| watch))?;
        }
    }
    Ok(Response::Done)
}

fn leaving() -> Error {
    Error::new(Errno::SHUTDOWN, "the mount is already being unmounted")
}

/// Unmounts, and waits for the rank to stop.
async fn end(
    mounted: &Mounted,
    lazy: bool,
    limit: Duration,
    reprieve: &mut Reprieve,
) -> Result<()> {
    if mounted.leaving.replace(true) {
        return Err(leaving());
    }
    let mountpoint = mounted.places.mountpoint.clone();
    aside(move || fuse::unmount(&mountpoint, lazy))
        .await
        .inspect_err(|_| mounted.leaving.set(false))?;
    let (reply, stopped) = oneshot::channel();
    mounted.endings.send(Ending { limit, reply: Some(reply) }).await.map_err(|_| leaving())?;
    let (outcome, passing) = stopped.await.map_err(|_| leaving())?;
    *reprieve = Some(passing);
    outcome
}

/// Merges the records of every rank that is within reach, and makes sure of this one's.
async fn sync_file(mounted: &Mounted, path: OsString) -> Result<()> {
    let (backing, engine) = (mounted.rank.backing.clone(), &mounted.rank.engine);
    let listing = aside(move || {
        let path = Path::new(&path);
        let dir = backing.open_beneath(path.parent().unwrap_or(path))?;
        backing.look(
            statat(dir, path.file_name().unwrap_or_default(), AtFlags::SYMLINK_NOFOLLOW)?.st_ino,
        )
    });
    let listing = listing.await?;
    if let Some(merge) = access::merge_first(&listing, false) {
        engine.command(merge).await?;
        engine.command(Command::Sync(Some(listing.key))).await?;
    }
    let losses = &mounted.rank.journal.losses;
    losses.check(Some(listing.key), &losses.watch())
}
