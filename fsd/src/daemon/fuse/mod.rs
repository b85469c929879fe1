//! The kernel's side of a mount: mounting, and choosing the thread that serves each request.

mod convert;
mod features;
mod readers;
mod replies;
mod requests;

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use fuser::{MountOption, Request, Session, SessionACL};
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use tokio::sync::oneshot;

use self::readers::{Readers, THREADS};
use crate::fs::{Caller, Fs};

/// Threads for requests that may block while the others are busy. More requests than this queue.
const SPARE_THREADS: usize = 1024;

const NOBODY: u32 = 65_534;

struct Adapter {
    fs: Arc<Fs>,
    readers: Readers,
    spare: tokio::runtime::Handle,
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
    fn serve(&self, request: &Request, job: impl FnOnce(&Fs, &Caller) + Send + 'static) {
        if let Err(job) = self.readers.try_here(job, |job| job(&self.fs, &caller(request))) {
            self.serve_aside(request, job);
        }
    }

    fn serve_aside(&self, request: &Request, job: impl FnOnce(&Fs, &Caller) + Send + 'static) {
        let (fs, caller) = (self.fs.clone(), caller(request));
        self.spare.spawn_blocking(move || job(&fs, &caller));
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
    let adapter = Adapter {
        fs,
        readers: Readers::default(),
        spare: spare.handle().clone(),
        direct_mmap: false,
    };
    let session = Session::new(adapter, mountpoint, &config)
        .context(|| format!("cannot mount {mountpoint:?}"))?;
    let (ending, ended) = oneshot::channel();
    std::thread::Builder::new().name("fuse".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::error!("the mount stopped serving: {error}");
        }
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
