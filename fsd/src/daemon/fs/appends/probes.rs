//! Reads what `/proc` says of a writing thread, without ever waiting long for it.
//!
//! These files block their reader while the process execs, and an exec waits for its files to be closed,
//! here or on a mount that hangs. So a thread of its own makes each probe.

use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;

const MAX_IDLE: usize = 4;
/// A prober that is only slow to be scheduled is waited for, up to so many looks at it.
const LOOK: Duration = Duration::from_millis(20);
const MAX_LOOKS: u32 = 500;

type Probe = (Box<dyn FnOnce() + Send>, SyncSender<()>);

struct Prober {
    thread: u32,
    probes: SyncSender<Probe>,
}

#[derive(Default)]
pub struct Probers(Mutex<Vec<Prober>>);

/// What a thread is doing, as far as that tells whether it is in a `write`.
pub enum Activity {
    Writing,
    /// In another system call, in none, or stopped, which it cannot be within one.
    Elsewhere,
    /// In a wait that a signal can end: for a reply of ours, or for anything else.
    Asleep,
    /// With the processor time that it has used.
    Running(Duration),
    /// In the kernel, as for a page of its buffer.
    Blocked,
}

/// The system call in which a thread sleeps, and its third argument. The number is -1 outside any.
pub enum Syscall {
    Running,
    In(libc::c_long, usize),
    Unknown,
}

/// The calls that raise a thread's count when they return.
const COUNTED: [libc::c_long; 7] = [
    libc::SYS_write,
    libc::SYS_pwrite64,
    libc::SYS_writev,
    libc::SYS_pwritev,
    libc::SYS_pwritev2,
    libc::SYS_sendfile,
    libc::SYS_copy_file_range,
];
/// The others that write, of which one cannot be told from the next.
const UNCOUNTED: [libc::c_long; 3] =
    [libc::SYS_io_submit, libc::SYS_io_uring_enter, libc::SYS_splice];

/// Takes the right to trace the thread.
pub fn syscall(thread: u32) -> Syscall {
    let line = std::fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
    let words: Vec<_> = line.split_whitespace().collect();
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).unwrap_or(0);
    match words[..] {
        ["running"] => Syscall::Running,
        ["-1", _, _] => Syscall::In(-1, 0),
        // A 32-bit program, whose stack is low, has other numbers.
        [number, _, _, len, _, _, _, stack, _] if hex(stack) > u32::MAX.into() => {
            number.parse().map_or(Syscall::Unknown, |number| Syscall::In(number, hex(len) as usize))
        }
        _ => Syscall::Unknown,
    }
}

/// A thread's state, and its processor time.
fn state(thread: u32) -> Option<(char, Duration)> {
    let stat = std::fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let state = fields.next()?.chars().next()?;
    let ticks: u64 = fields.skip(10).take(2).filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    Some((state, Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())))
}

/// Only a thread that `makes_calls` has a system call to show.
pub fn activity(thread: u32, makes_calls: bool) -> Activity {
    match makes_calls.then(|| syscall(thread)) {
        Some(Syscall::In(number, _)) if COUNTED.contains(&number) => return Activity::Writing,
        Some(Syscall::In(number, _)) if !UNCOUNTED.contains(&number) => return Activity::Elsewhere,
        _ => {}
    }
    match state(thread) {
        Some(('T' | 't' | 'Z' | 'X', _)) => Activity::Elsewhere,
        Some(('R', used)) => Activity::Running(used),
        Some(('D', _)) => Activity::Blocked,
        _ => Activity::Asleep,
    }
}

impl Prober {
    fn start() -> Option<Self> {
        let ((probes, received), (tell, told)) = (sync_channel::<Probe>(1), sync_channel(1));
        let run = move || {
            let _ = tell.send(rustix::thread::gettid().as_raw_pid() as u32);
            for (probe, done) in received {
                probe();
                let _ = done.send(());
            }
        };
        std::thread::Builder::new().name("prober".into()).spawn(run).ok()?;
        Some(Self { thread: told.recv().ok()?, probes })
    }
}

impl Probers {
    /// Returns when the probe has been made, or is blocked. It then keeps its thread, and this says false.
    pub fn run(&self, probe: impl FnOnce() + Send + 'static) -> bool {
        let idle = self.0.lock().pop();
        let Some(prober) = idle.or_else(Prober::start) else {
            probe();
            return true;
        };
        let (finish, finished) = sync_channel(1);
        let _ = prober.probes.send((Box::new(probe), finish));
        for _ in 0..MAX_LOOKS {
            match finished.recv_timeout(LOOK) {
                Ok(()) => {
                    let mut idle = self.0.lock();
                    idle.truncate(MAX_IDLE - 1);
                    idle.push(prober);
                    return true;
                }
                Err(RecvTimeoutError::Timeout)
                    if !matches!(state(prober.thread), Some(('D', _))) => {}
                Err(_) => break,
            }
        }
        false
    }
}
