//! The kernel's side of a mount: mounting, and choosing the thread that serves each request.

mod backlog;
mod convert;
mod features;
mod pending;
mod readers;
mod replies;
mod requests;

use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};

use fuser::{MountOption, Notifier, Request, Session, SessionACL};
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use tokio::sync::oneshot;

use self::backlog::Backlog;
use self::pending::Pending;
use self::readers::{Blocking, Readers, THREADS};
use self::replies::Answer;
use crate::fs::{Caller, Fs};

/// Threads for requests that may block while the others are busy. More requests than this queue.
const SPARE_THREADS: usize = 1024;
/// Past so many requests on those threads or in their queue, all but closes fail with `EBUSY`.
const MAX_ASIDE: usize = 4096;

const NOBODY: u32 = 65_534;

struct Adapter {
    fs: Arc<Fs>,
    readers: Arc<Readers>,
    backlog: Arc<Backlog>,
    pending: Arc<Pending>,
    spare: tokio::runtime::Handle,
    /// Each job for the spare threads has a clone.
    aside: Arc<()>,
    /// Set before the first request is read.
    notifier: Arc<OnceLock<Notifier>>,
    /// The kernel can map a file that bypasses its cache.
    direct_mmap: bool,
}

fn caller(request: &Request) -> Caller {
    // Only an id-mapped mount, which this never is, leaves the ids out.
    let (uid, gid) = (request.uid().unwrap_or(NOBODY), request.gid().unwrap_or(NOBODY));
    Caller { request: request.request_id().0, thread: request.pid(), uid, gid }
}

impl Adapter {
    /// Serves a request that may block. One reading thread always stays free, so that appends go on
    /// however slow the backing is.
    fn serve<R: Answer<T>, T>(
        &self,
        request: &Request,
        reply: R,
        job: impl FnOnce(&Fs, &Caller) -> Result<T> + Send + 'static,
    ) {
        self.readers.begin(request.pid(), 0);
        match self.readers.may_block() {
            Some(blocking) => self.serve_here(request, reply, blocking, job),
            None => self.serve_aside(request, reply, job),
        }
        self.readers.end();
    }

    fn serve_here<R: Answer<T>, T>(
        &self,
        request: &Request,
        reply: R,
        blocking: Blocking<'_>,
        job: impl FnOnce(&Fs, &Caller) -> Result<T>,
    ) {
        let caller = caller(request);
        self.pending.enter(caller, reply);
        self.pending.finish::<R, T>(&self.fs, &caller, job(&self.fs, &caller), Some(blocking));
    }

    fn serve_aside<R: Answer<T>, T>(
        &self,
        request: &Request,
        reply: R,
        job: impl FnOnce(&Fs, &Caller) -> Result<T> + Send + 'static,
    ) {
        if Arc::strong_count(&self.aside) > MAX_ASIDE {
            return reply.answer(&self.fs, Err(Errno::BUSY.into()));
        }
        let (pending, caller) = (self.pending.clone(), caller(request));
        pending.enter(caller, reply);
        self.spawn(move |fs| {
            let outcome = fs.waits.ensure_awaited(&caller).and_then(|()| job(fs, &caller));
            pending.finish::<R, T>(fs, &caller, outcome, None);
        });
    }

    /// Runs a job that closes something, and so is never refused. There are as many as things are open.
    fn close(&self, job: impl FnOnce(&Fs) + Send + 'static) {
        let close = self.backlog.begin_close();
        let job = move |fs: &Fs| {
            job(fs);
            drop(close);
        };
        match self.readers.may_block() {
            Some(_blocking) => job(&self.fs),
            None => self.spawn(job),
        }
        self.readers.end();
    }

    fn spawn(&self, job: impl FnOnce(&Fs) + Send + 'static) {
        let (fs, counted) = (self.fs.clone(), self.aside.clone());
        self.spare.spawn_blocking(move || {
            job(&fs);
            drop(counted);
        });
    }
}

/// Mounts, and serves requests on threads of its own. The receiver ends when the kernel lets go.
pub fn mount(
    fs: Arc<Fs>,
    backing: &Path,
    mountpoint: &Path,
    allow_other: bool,
) -> Result<oneshot::Receiver<()>> {
    let spare = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(SPARE_THREADS)
        .thread_name("spare")
        .build()?;
    let mut config = fuser::Config::default();
    config.n_threads = Some(THREADS);
    config.mount_options = vec![
        MountOption::FSName(backing.to_string_lossy().into()),
        // `MountOption::Subtype` reaches only `fusermount3`, which root's mounts do without.
        MountOption::CUSTOM("subtype=plait".into()),
    ];
    if allow_other {
        // The backing sees only the daemon's identity, so the kernel must check each caller's.
        config.acl = SessionACL::All;
        config.mount_options.push(MountOption::DefaultPermissions);
    }
    let notifier = Arc::<OnceLock<Notifier>>::default();
    let (readers, backlog) = (Arc::<Readers>::default(), Arc::<Backlog>::default());
    let adapter = Adapter {
        notifier: notifier.clone(),
        pending: Pending::watched(&fs)?,
        aside: Arc::default(),
        fs: fs.clone(),
        readers: readers.clone(),
        backlog: backlog.clone(),
        spare: spare.handle().clone(),
        direct_mmap: false,
    };
    let session = Session::new(adapter, mountpoint, &config)
        .context(|| format!("cannot mount {mountpoint:?}"))?;
    notifier.get_or_init(|| session.notifier());
    // It must not keep the connection open once nobody serves it.
    let device = Arc::new(session.as_fd().try_clone_to_owned()?);
    let polled = Arc::downgrade(&device);
    readers.device.get_or_init(|| polled.clone());
    fs.locks.catch_up_by(move |enough| {
        polled.upgrade().inspect(|device| backlog.catch_up(device, &readers, enough));
    });
    let (ending, ended) = oneshot::channel();
    std::thread::Builder::new().name("fuse".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::error!("the mount stopped serving: {error}");
        }
        drop(device);
        drop(ending);
        drop(spare);
    })?;
    Ok(ended)
}

/// A `lazy` unmount succeeds while files are open, and they stay usable.
pub fn unmount(mountpoint: &Path, lazy: bool) -> Result<()> {
    let doing = || format!("cannot unmount {mountpoint:?}");
    match rustix::mount::unmount(
        mountpoint,
        if lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() },
    ) {
        Err(Errno::PERM) => {}
        Err(Errno::BUSY) => {
            return Err(Error::new(Errno::BUSY, "a process is using it; `fuser -vm` shows which"))
                .context(doing);
        }
        unmounted => return unmounted.context(doing),
    }
    let mut helper = Command::new("fusermount3");
    let output = helper
        .arg(if lazy { "-uz" } else { "-u" })
        .arg("--")
        .arg(mountpoint)
        .stdin(Stdio::null())
        .output()
        .context(doing)?;
    if !output.status.success() {
        return Err(Error::new(Errno::BUSY, String::from_utf8_lossy(&output.stderr).trim()))
            .context(doing);
    }
    Ok(())
}
