//! A lock is gone when the `close` of its last descriptor returns, and no sooner.

use std::fs::{self, File, TryLockError};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use plaitfs_tests::{Cluster, Run};

/// Each of `PAIRS` is a way to take a lock, and an attempt or a query that the lock would be in the way of.
const PRELUDE: &str = "import fcntl, os, struct, subprocess
def ranged(file, command, start=0):
    return fcntl.fcntl(file, command, struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, start, 1, 0))
def flock(file): fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
def ofd(file): ranged(file, fcntl.F_OFD_SETLK)
def posix(file): ranged(file, fcntl.F_SETLK)
def query(file, command):
    if struct.unpack_from('h', ranged(file, command))[0] != fcntl.F_UNLCK: raise BlockingIOError
def getlk(file): query(file, fcntl.F_GETLK)
def ofd_getlk(file): query(file, fcntl.F_OFD_GETLK)
PAIRS = [(flock, flock)] + [(one, other) for one in (ofd, posix) for other in (ofd, posix, getlk, ofd_getlk)]
def opened(rank, name): return os.open(f'mount{rank}/{name}', os.O_RDWR | os.O_CREAT)
def is_free(file, attempt):
    try: attempt(file)
    except BlockingIOError: return False
    return True
log = os.open('mount0/pending', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
";

fn run(cluster: &Cluster, script: &str) {
    cluster.command("python3").args(["-c", &format!("{PRELUDE}{script}")]).succeeds();
}

/// A refusal after the deadline is allowed, so it is far off.
fn two_ranks() -> Cluster {
    Cluster::of(2).config("merge.interval = '1h'\nmerge.deadline = '1min'").start()
}

const EVERY_KIND: &str = "for rank in 0, 1:
  for take, attempt in PAIRS:
    for turn in range(8):
        name = f'{rank}.{take.__name__}.{attempt.__name__}.{turn}'
        held, rival = opened(0, name), opened(rank, name)
        take(held)
        if turn % 2: os.write(log, b'x')
        os.close(held)
        assert is_free(rival, attempt), name
        os.close(rival)";

#[test]
fn every_kind_of_lock_is_free_on_every_rank_once_it_is_closed() {
    run(&two_ranks(), EVERY_KIND);
}

#[test]
fn a_lock_is_free_once_it_is_closed_on_a_rank_that_is_busy() {
    let (cluster, done) = (two_ranks(), AtomicBool::new(false));
    let (rank, done) = (&cluster[0], &done);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(move || while !done.load(Relaxed) && rank.mountpoint.metadata().is_ok() {});
        }
        let script = format!("{PRELUDE}{EVERY_KIND}");
        let outcome = cluster.command("python3").args(["-c", &script]).outcome();
        done.store(true, Relaxed);
        assert!(outcome.status.success(), "{outcome:?}");
    });
}

/// The kernel sends only 16 releases at a time, and each of these waits for the merge.
#[test]
fn the_last_of_many_locks_that_are_closed_together_is_free() {
    let script = "for turn in range(5):
    held = [opened(0, f'{turn}.{number}') for number in range(60)]
    rival = opened(1, f'{turn}.59')
    for file in held: flock(file)
    for file in held: os.close(os.dup(file))
    os.write(log, bytes(4 << 20))
    for file in held: os.close(file)
    assert is_free(rival, flock), turn";
    run(&two_ranks(), script);
}

#[test]
fn an_inherited_lock_lasts_until_its_last_holder_has_gone() {
    let script = "for rank in 0, 1:
  for take, attempt in (flock, flock), (ofd, ofd), (ofd, getlk):
    name = f'{rank}.{take.__name__}.{attempt.__name__}'
    held, rival = opened(0, name), opened(rank, name)
    take(held)
    child = subprocess.Popen('cat', stdin=subprocess.PIPE, pass_fds=[held])
    os.close(held)
    assert not is_free(rival, attempt), name
    os.write(log, b'x')
    child.communicate()
    assert is_free(rival, attempt), name";
    run(&two_ranks(), script);
}

/// The kernel names the owner by the address of the open file, which the next `open` may get.
#[test]
fn a_file_that_is_opened_again_does_not_inherit_the_ranges_of_the_closed_one() {
    let script = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
rival = opened(1, 'f')
for turn in range(50):
    held = opened(0, 'f')
    ranged(held, fcntl.F_OFD_SETLK, turn)
    assert turn == 0 or is_free(rival, lambda file: ranged(file, fcntl.F_OFD_SETLK, turn - 1)), turn
    os.close(held)";
    run(&two_ranks(), script);
}

#[test]
fn a_refusal_asks_only_a_rank_that_may_have_closed_the_file_and_does_without_its_answer() {
    let cluster = Cluster::of(3).start();
    let held = File::create(cluster[0].path("lock")).unwrap();
    let rival = File::open(cluster[1].path("lock")).unwrap();
    let complaints = || {
        assert!(matches!(rival.try_lock(), Err(TryLockError::WouldBlock)));
        let log = fs::read_to_string(&cluster[1].log).unwrap();
        log.matches("may outlast the close of its file").count()
    };
    held.lock().unwrap();
    [0, 2].into_iter().for_each(|rank| cluster[rank].suspend());
    assert_eq!(complaints(), 0, "no descriptor has been closed");
    cluster[0].resume();
    drop(held.try_clone().unwrap());
    assert_eq!(complaints(), 0, "the silent rank has no lock");
    cluster[0].suspend();
    assert_eq!(complaints(), 1);
    cluster[0].resume();
}
