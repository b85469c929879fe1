//! The daemon as a process: its limits, its memory, its log and its standard streams.

use std::fs::File;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use plaitfs_engine::{Context, Result};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// A detached daemon's log, in its journal directory. Past the limit it becomes `log.old`.
pub const LOG: &str = "log";
const MAX_LOG: u64 = 16 << 20;

static UMASK: AtomicU32 = AtomicU32::new(0o077);

/// The one that the daemon was started with.
pub fn users_umask() -> u32 {
    UMASK.load(Relaxed)
}

pub fn prepare() {
    plaitfs_fabric::reset_signal_handlers();
    // A rank that has lost a thread could hold up the others. A dead one cannot, and its journal is safe.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // The kernel has applied each caller's own mask.
    UMASK.store(rustix::process::umask(Mode::empty()).bits(), Relaxed);
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // SAFETY: plain calls with plain numbers, before any other thread exists.
    unsafe {
        // A file size limit must give `EFBIG`, not kill the daemon.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        // A scheduler sends these to every process of a job, to say that its time is nearly up.
        for warning in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGXCPU] {
            libc::signal(warning, libc::SIG_IGN);
        }
        // Blocks are allocated and freed all the time, by many threads. They should come from one heap
        // that keeps its pages while busy; `release_memory` gives them back.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

pub fn release_memory() {
    // SAFETY: it touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}

/// An MPI launcher pins each rank to a core, which the job's own rank then needs.
pub fn unpin() {
    let mut all = rustix::thread::CpuSet::new();
    (0..rustix::thread::CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &all);
}

/// Logs to standard error. Libraries say only what is serious, unless the level is `trace`.
pub fn start_logging(level: &str) {
    let level = level.parse().unwrap_or(LevelFilter::INFO);
    let others = if level == LevelFilter::TRACE { LevelFilter::DEBUG } else { LevelFilter::ERROR };
    let filter = Targets::new().with_target("plait", level).with_default(others);
    // It complains of each reply to a request that an unmount has ended.
    let filter = filter.with_target("fuser::reply", LevelFilter::OFF);
    let format = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // `plait recover` starts one rank after another, and the first sets this up for all.
    let _ = tracing_subscriber::registry().with(format).with(filter).try_init();
}

/// Lets go of the launcher's pipes and working directory.
pub fn leave_launcher(log_dir: Option<&Path>) -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    log_dir.map_or(Ok(()), open_log)
}

fn open_log(dir: &Path) -> Result<()> {
    let path = dir.join(LOG);
    let log = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(&path)
        .context(|| format!("cannot open {path:?}"))?;
    Ok(rustix::stdio::dup2_stderr(&log)?)
}

pub fn rotate_log(dir: &Path) -> Result<()> {
    if std::fs::metadata(dir.join(LOG)).is_ok_and(|meta| meta.len() > MAX_LOG) {
        std::fs::rename(dir.join(LOG), dir.join("log.old"))?;
        open_log(dir)?;
    }
    Ok(())
}

/// Whether the log has nothing that anyone would come back for.
pub fn log_is_routine(dir: &Path) -> bool {
    let routine = |line: &str| line.split_whitespace().nth(1) == Some("INFO");
    std::fs::read_to_string(dir.join(LOG)).is_ok_and(|log| log.lines().all(routine))
}

/// Tells systemd, if it started the daemon, that the mount serves requests.
pub fn notify_ready() -> Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&socket),
    };
    let sent =
        address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address));
    sent.map(drop).context(|| format!("cannot notify {socket:?}"))
}
