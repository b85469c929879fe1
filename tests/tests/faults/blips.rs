//! An error from the backing may fail a program's call, but never makes it succeed wrongly.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use plaitfs_tests::view::{Fault, View};
use plaitfs_tests::{Cluster, Run, as_root, wait_until};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};

const ERRORS: [&str; 7] = ["ESTALE", "ENOENT", "EIO", "EROFS", "ENOSPC", "EDQUOT", "EACCES"];

fn with_a_view(test: impl FnOnce(&Cluster, &View)) {
    as_root(|| {
        let mut cluster = Cluster::of(1).local_backing().prepare();
        let view = View::of(&mut cluster, 0);
        cluster.start_all();
        test(&cluster, &view);
    });
}

#[test]
fn a_descriptor_that_fails_to_join_its_file_still_appends_through_the_journal() {
    with_a_view(|cluster, view| {
        for errno in ERRORS {
            let mut file = File::create(cluster[0].path(errno)).unwrap();
            fcntl_setfl(&file, OFlags::APPEND).unwrap();
            let failing = view.inject("/^link", Fault::Errno(errno));
            assert!(file.write(b"refused").is_err(), "{errno}");
            drop(failing);
            file.write_all(b"taken").and_then(|()| file.sync_all()).unwrap();
            let main = view.backing.join(errno);
            assert_eq!(fs::read_to_string(&main).unwrap(), "taken");
            assert_eq!(fs::metadata(main).unwrap().nlink(), 2, "not pinned after {errno}");
        }
    });
}

#[test]
fn a_listing_or_a_read_fails_rather_than_end_early() {
    with_a_view(|cluster, view| {
        fs::write(view.backing.join("f"), "text").unwrap();
        for errno in ERRORS {
            let failing = view.inject("getdents64,pread64", Fault::Errno(errno));
            let read = fs::read_to_string(cluster[0].path("f"));
            drop(failing);
            assert!(read.is_err(), "{errno}: {read:?}");

            // The view's own C library hides `ENOENT` from it, so this goes into the daemon's call.
            let trace = cluster.root().join("trace");
            let inject = format!("inject=getdents64:error={errno}");
            let mut strace = cluster.command("strace");
            strace.args(["-f", "-e", "trace=getdents64", "-e", &inject, "-p"]);
            strace.arg(cluster[0].pid().to_string()).stderr(File::create(&trace).unwrap());
            let mut strace = strace.spawn().unwrap();
            wait_until("strace has attached", || {
                fs::read_to_string(&trace).unwrap().contains("attached")
            });
            let listed = cluster[0].bash("ls").outcome();
            kill_process(Pid::from_child(&strace), Signal::TERM).unwrap();
            strace.wait().unwrap();
            assert!(!listed.status.success(), "{errno}: {listed:?}");
        }
    });
}

#[test]
fn a_truncation_that_succeeds_has_pulled_the_pointer_back() {
    with_a_view(|cluster, view| {
        let (queue, taken) = (cluster[0].path("queue"), cluster[0].path(".plait/take/queue"));
        let refill = || fs::write(view.backing.join("queue"), "line\n").unwrap();
        let truncate = || File::options().write(true).truncate(true).open(&queue);
        refill();
        assert_eq!(fs::read_to_string(&taken).unwrap(), "line\n");
        for calls in ["openat", "%%stat"] {
            let is_spoiled = |nth: &usize| {
                let failing = view.inject_once(calls, Fault::Errno("ENOENT"), *nth);
                let (outcome, spoiled) = (truncate(), failing.count() > 0);
                drop(failing);
                outcome.or_else(|_| truncate()).unwrap();
                refill();
                assert_eq!(fs::read_to_string(&taken).unwrap(), "line\n", "{calls}, call {nth}");
                spoiled
            };
            assert!((1..).take_while(is_spoiled).count() > 1, "nothing was injected");
        }
    });
}
