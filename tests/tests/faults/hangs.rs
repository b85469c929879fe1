//! What a mount still does for its processes while its view of the backing hangs.

use std::fs;
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use plaitfs_tests::view::View;
use plaitfs_tests::{Cluster, Run, as_root, programs, wait_until};
use rustix::process::{Pid, Signal, kill_process};

fn behind_a_view(config: &str) -> (Cluster, View) {
    let mut cluster = Cluster::of(1).local_backing().config(config).prepare();
    let view = View::of(&mut cluster, 0);
    cluster.start_all();
    (cluster, view)
}

/// Python, which runs a first script at once, and a second when told to.
struct Waiter(Child);

impl Waiter {
    fn new(cluster: &Cluster, name: &str, first: &str, second: &str) -> Self {
        // A shell starts its background jobs with SIGQUIT ignored.
        let script = format!(
            "import fcntl, os, resource, signal\nsignal.signal(signal.SIGQUIT, signal.SIG_DFL)\n\
             resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n\
             path = 'mount0/{name}'\n{first}\nprint()\ninput()\nprint()\n{second}"
        );
        let mut python = cluster.command("python3");
        python.args(["-uSc", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut waiter = Self(python.spawn().unwrap());
        waiter.hear();
        waiter
    }

    fn hear(&mut self) {
        let heard = BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new());
        assert_eq!(heard.unwrap(), 1);
    }

    fn get_stuck(&mut self) {
        writeln!(self.0.stdin.as_mut().unwrap()).unwrap();
        self.hear();
        let status = format!("/proc/{}/status", self.0.id());
        wait_until("it waits", || fs::read_to_string(&status).unwrap().contains("State:\tS"));
    }
}

#[test]
fn appends_go_on_when_the_thread_that_served_a_run_of_requests_alone_gets_stuck() {
    let (cluster, view) = behind_a_view("");
    let mut log = cluster[0].open_append("a.log");
    let mut busy = Waiter::new(&cluster, "a.log", "", "while True: os.stat(path)");
    busy.get_stuck();
    for _ in 0..10 {
        std::thread::sleep(Duration::from_millis(20));
        let _hang = view.hang();
        log.write_all(b"line\n").unwrap();
    }
    busy.0.kill().and_then(|()| busy.0.wait()).unwrap();
    assert_eq!(cluster[0].read("a.log"), "line\n".repeat(10));
}

#[test]
fn a_fatal_signal_ends_any_wait_and_nothing_is_left_open_or_locked() {
    let (cluster, view) = behind_a_view("");
    let open = "file = os.open(path, os.O_RDWR | os.O_APPEND)";
    let locked = &format!("{open}; fcntl.lockf(file, fcntl.LOCK_EX); os.write(file, b'last')");
    // The kernel locks the directory, and the others would wait for that.
    let in_dir = "os.mkdir('mount0/dir'); dir = os.open('mount0/dir', os.O_PATH)";
    let calls = [
        ("stat", "", "os.stat(path)", Signal::KILL),
        ("open", "", open, Signal::TERM),
        ("create", in_dir, "os.open('new', os.O_CREAT, dir_fd=dir)", Signal::QUIT),
        ("list", "", "os.listdir('mount0')", Signal::KILL),
        ("read", open, "os.read(file, 10)", Signal::KILL),
        ("fsync", open, "os.write(file, b'x'); os.fsync(file)", Signal::KILL),
        ("lock", open, "fcntl.lockf(file, fcntl.LOCK_EX)", Signal::KILL),
        ("pwrite", "file = os.open(path, os.O_WRONLY)", "os.write(file, b'late')", Signal::KILL),
        ("truncate", open, "os.ftruncate(file, 0)", Signal::KILL),
        ("close", locked, "input()", Signal::KILL),
        ("exit", locked, "os._exit(0)", Signal::KILL),
    ];
    let mut waiters = calls.map(|(name, first, second, signal)| {
        fs::write(view.backing.join(name), "kept").unwrap();
        (name, Waiter::new(&cluster, name, first, second), signal)
    });
    let hang = view.hang();
    waiters.iter_mut().for_each(|(_, waiter, _)| waiter.get_stuck());
    assert!(cluster[0].status().backlog_bytes > 0);
    for (_, waiter, signal) in &waiters {
        kill_process(Pid::from_child(&waiter.0), *signal).unwrap();
    }
    for (name, waiter, _) in &mut waiters {
        wait_until(&format!("the wait in {name} ends"), || waiter.0.try_wait().unwrap().is_some());
    }
    drop(hang);

    wait_until("the daemon has closed the files", || {
        let open = fs::read_dir(format!("/proc/{}/fd", cluster[0].pid())).unwrap().flatten();
        let mut open = open.filter_map(|fd| fs::read_link(fd.path()).ok());
        !open.any(|path| path.starts_with(&view.path) && path.is_file())
    });
    cluster[0].unmount();
    let read = |name| fs::read_to_string(view.backing.join(name)).unwrap();
    assert_eq!(
        ["pwrite", "truncate", "close", "exit"].map(read),
        ["kept", "kept", "keptlast", "keptlast"]
    );
}

#[test]
fn a_site_wide_mount_gives_its_status_while_the_backing_hangs() {
    as_root(|| {
        let (cluster, view) = behind_a_view("allow_other = true");
        let _hang = view.hang();
        assert_eq!(cluster[0].status().journal.dir, cluster[0].journal);
    });
}

#[test]
fn a_long_write_stays_one_record_however_long_it_waits_for_room() {
    let (cluster, view) = behind_a_view("journal.max_size = '8MiB'");
    let [mut filler, mut long] = ["filler", "long"].map(|name| cluster[0].open_append(name));
    let hang = view.hang();
    (0..45).for_each(|_| filler.write_all(&[1; 100_000]).unwrap());
    std::thread::scope(|scope| {
        let writer =
            scope.spawn(|| long.write_vectored(&[IoSlice::new(&[2; 3000]); 1024]).unwrap());
        // The length of the fault.
        std::thread::sleep(Duration::from_millis(2500));
        let stalled = !writer.is_finished();
        drop(hang);
        assert_eq!((stalled, writer.join().unwrap()), (true, 3_072_000));
    });
    let mut log = cluster.command(programs::plait());
    let records = log.args(["log", "--json"]).arg(cluster[0].path("long")).succeeds();
    assert!(records.lines().count() == 1 && records.contains("3072000"), "{records}");
}
