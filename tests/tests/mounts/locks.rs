//! Locks hold across ranks, and hand appends over in order.

mod closing;
mod sqlite;

use std::fs::{File, TryLockError};

use plaitfs_tests::{Cluster, Run};

/// Each rank takes the lock in turn, and appends the next number, which it keeps in the lock file.
fn assert_turns_are_in_order(take_and_append: &str) {
    let cluster = Cluster::of(3).config("merge.interval = '1h'").start();
    let script = format!(
        "import fcntl, os
for _ in range(25):
    lock = os.open('lock', os.O_RDWR | os.O_CREAT)
    {take_and_append}
    number = int(os.pread(lock, 20, 0) or 0) + 1
    os.pwrite(lock, b'%d' % number, 0)
    with open('turns.log', 'a') as log:
        print(number, file=log)
    os.close(lock)"
    );
    std::thread::scope(|scope| {
        for rank in &cluster.ranks {
            let mut command = rank.bash("python3 -c \"$SCRIPT\"");
            command.env("SCRIPT", &script);
            scope.spawn(move || command.succeeds());
        }
    });
    assert_eq!(
        cluster[0].read("turns.log"),
        (1..=75).map(|number| format!("{number}\n")).collect::<String>()
    );
}

#[test]
fn flock_orders_appends_to_another_file_exactly() {
    assert_turns_are_in_order("fcntl.flock(lock, fcntl.LOCK_EX)");
}

#[test]
fn an_fcntl_lock_orders_appends_to_another_file_exactly() {
    assert_turns_are_in_order("fcntl.lockf(lock, fcntl.LOCK_EX)");
}

/// The kernel names such a lock's owner by the address of the open file, which the next `open` may get.
#[test]
fn the_late_release_of_a_closed_file_leaves_the_next_lock_alone() {
    let cluster = Cluster::of(2).config("merge.interval = '1h'").start();
    let script = "import fcntl, os, struct
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
def flock(file, wait): fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
def ofd(file, wait):
    whole = struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0)
    fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, whole)
log = os.open('log', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
for take in flock, ofd:
    name = take.__name__
    lock = os.open(name, os.O_RDWR | os.O_CREAT)
    rival = os.open(os.path.join(os.environ['THERE'], name), os.O_RDWR)
    take(lock, True)
    shared = 0
    for _ in range(30):
        os.write(log, b'x')
        os.close(lock)
        lock = os.open(name, os.O_RDWR)
        take(lock, True)
        os.fsync(log)
        try: take(rival, False)
        except BlockingIOError: continue
        shared += 1
        break
    print(name, shared)";
    let mut python = cluster[0].bash("python3 -c \"$SCRIPT\"");
    python.env("SCRIPT", script).env("THERE", &cluster[1].mountpoint);
    assert_eq!(python.succeeds(), "flock 0\nofd 0\n", "two ranks held one exclusive lock");
}

#[test]
fn unlocking_puts_the_holders_appends_in_the_main_file() {
    let cluster = Cluster::of(1).start();
    let file = cluster[0].open_append("a.log");
    file.lock().unwrap();
    std::io::Write::write_all(&mut &file, b"no newline").unwrap();
    file.unlock().unwrap();
    assert_eq!(std::fs::read(cluster.main_file("a.log")).unwrap(), b"no newline");
}

#[test]
fn shared_locks_and_separate_ranges_do_not_conflict() {
    let cluster = Cluster::of(2).start();
    let (first, second) =
        (File::create(cluster[0].path("f")).unwrap(), File::open(cluster[1].path("f")).unwrap());
    let reader = File::open(cluster[0].path("f")).unwrap();
    reader.lock_shared().unwrap();
    second.try_lock_shared().unwrap();
    assert!(matches!(first.try_lock(), Err(TryLockError::WouldBlock)));
    let script = "import fcntl, os, struct
a, b = os.open('mount0/g', os.O_RDWR | os.O_CREAT), os.open('mount1/g', os.O_RDWR)
fcntl.lockf(a, fcntl.LOCK_EX, 10, 0)
fcntl.lockf(b, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 10)
found = struct.unpack('hhqqi', fcntl.fcntl(b, fcntl.F_GETLK, struct.pack('hhqqi', fcntl.F_RDLCK, 0, 5, 1, 0)))
print(found[0] == fcntl.F_WRLCK, found[2:4])
try:
    fcntl.lockf(b, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 9)
except BlockingIOError:
    print('busy')";
    assert_eq!(cluster.command("python3").args(["-c", script]).succeeds(), "True (0, 10)\nbusy\n");
}

#[test]
fn a_wait_for_a_lock_can_be_interrupted_and_a_dead_ranks_lock_is_freed() {
    let cluster = Cluster::of(2).start();
    let held = File::create(cluster[0].path("lock")).unwrap();
    held.lock().unwrap();
    assert_eq!(cluster[1].bash("flock -w 0.2 -E 7 lock true").outcome().status.code(), Some(7));
    cluster[0].kill();
    cluster[1].bash("flock lock true").succeeds();
}

#[test]
fn an_append_waits_for_the_holder_of_a_lease_on_the_main_file() {
    let cluster = Cluster::of(1).local_backing().start();
    let script = "import fcntl, os, signal, subprocess, sys
leased = os.open(sys.argv[1], os.O_RDONLY | os.O_CREAT)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
writer = subprocess.Popen('echo line >> mount0/f', shell=True)
signal.sigwait([signal.SIGIO])
fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_UNLCK)
sys.exit(writer.wait())";
    cluster.command("python3").args(["-c", script]).arg(cluster.main_file("f")).succeeds();
    assert_eq!(cluster[0].read("f"), "line\n");
}
