//! `plait exec` changes speed and nothing else.

use std::fs;
use std::process::Command;

use plaitfs_tests::bypass::{self, CALLS, count_lines, scene};
use plaitfs_tests::{Cluster, Run, programs, wait_until};

const MANY: usize = 5000;

fn bypassed(cluster: &Cluster) -> usize {
    cluster[0].status().counters.bypassed_records as usize
}

/// Requires these counts of lines under each rule and by each call, of which over a third bypassed the kernel.
#[track_caller]
fn assert_scene(name: &str, files: &[&str], counts: &[usize]) {
    let cluster = Cluster::of(2).start();
    for (file, calls) in files.iter().flat_map(|file| CALLS.map(|calls| (file, calls))) {
        let (before, file) = (bypassed(&cluster), &format!("{calls}-{file}"));
        scene(&cluster, name, file).env("CALLS", calls).succeeds();
        assert_eq!(count_lines(&cluster[1].read(file)), counts, "{file}");
        let taken = bypassed(&cluster) - before;
        assert!(taken * 3 > counts.iter().sum(), "only {taken} records of {file} took the bypass");
    }
}

#[test]
fn the_record_tests_pass_with_the_bypass() {
    bypass::rerun(&["records::", "locks::"], &[]);
}

#[test]
fn threads_keep_their_records_whole_and_in_order() {
    assert_scene("threads", &["a.log", "a.bin", "a.gz"], &[MANY; 4]);
}

#[test]
fn a_signal_handler_can_append_while_its_thread_does() {
    assert_scene("signals", &["a.log"], &[40 * MANY, MANY]);
}

#[test]
fn processes_that_take_turns_keep_their_order() {
    assert_scene("turns", &["a.log"], &[MANY]);
}

#[test]
fn stdio_and_write_share_their_order_and_their_partial_line() {
    assert_scene("mixed", &["a.log", "a.bin"], &[MANY]);
}

#[test]
fn a_stream_knows_its_offset() {
    assert_scene("offsets", &["a.log"], &[200]);
}

#[test]
fn a_stream_of_wide_characters_takes_the_bypass() {
    assert_scene("wide", &["a.log"], &[MANY]);
}

#[test]
fn cout_echo_and_awk_take_the_bypass() {
    let cluster = Cluster::of(1).start();
    let program = "#include <iostream>
        int main() { for (int n = 1; n <= 1000; n++) std::cout << n << std::endl; }";
    fs::write(cluster.root().join("cout.cc"), program).unwrap();
    cluster.command("c++").args(["-o", "cout", "cout.cc"]).succeeds();
    let wanted: String = (1..=1000).map(|number| format!("{number}\n")).collect();
    let scripts = [
        "./cout",
        "for n in {1..1000}; do echo $n; done",
        "awk 'BEGIN { for (n = 1; n <= 1000; n++) { print n; fflush() } }'",
    ];
    for (number, script) in scripts.into_iter().enumerate() {
        let before = bypassed(&cluster);
        let script = format!("{script} >> mount0/{number}.log");
        bypass::command(&cluster, "bash").args(["-c", &script]).succeeds();
        assert_eq!(cluster[0].read(format!("{number}.log")), wanted, "{script}");
        assert!(bypassed(&cluster) - before > 900, "{script}");
    }
}

#[test]
fn stdio_goes_through_the_kernel_in_an_unfamiliar_libc() {
    let cluster = Cluster::of(1).start();
    let strangers = [
        r#"const char *gnu_get_libc_version(void) { return "2.99"; }"#,
        "extern char _IO_file_jumps[];
        long _IO_file_write(void *, void *, long);
        static long other(void *stream, void *bytes, long len) { return _IO_file_write(stream, bytes, len); }
        __attribute__((constructor)) static void change_the_table(void) {
            void **slot = (void **)_IO_file_jumps + 15;
            mprotect((unsigned long)slot & -getpagesize(), (unsigned long)getpagesize(), 3);
            *slot = other;
        }",
    ];
    for (number, source) in strangers.into_iter().enumerate() {
        let library = cluster.root().join(format!("{number}.so"));
        fs::write(library.with_extension("c"), source).unwrap();
        let mut compile = cluster.command("cc");
        compile.args(["-std=gnu89", "-w", "-shared", "-fPIC", "-o"]).arg(&library);
        compile.arg(library.with_extension("c")).succeeds();
        // The last in the list starts first.
        let ours = bypass::command(&cluster, "printenv").arg("LD_PRELOAD").succeeds();
        let list = format!("{}:{}", ours.trim(), library.display());
        for calls in CALLS {
            let (before, file) = (bypassed(&cluster), format!("{number}-{calls}.log"));
            let mut command = scene(&cluster, "turns", &file);
            command.env("CALLS", calls).env("LD_PRELOAD", &list).succeeds();
            assert_eq!(count_lines(&cluster[0].read(&file)), [MANY]);
            assert_eq!(bypassed(&cluster) > before, calls == "write", "{file}");
        }
    }
}

#[test]
fn the_task_is_that_of_the_process_that_wrote_through_an_inherited_descriptor() {
    for calls in CALLS {
        let cluster = Cluster::of(1).start();
        scene(&cluster, "family", "a.log").env("CALLS", calls).env("SLURM_PROCID", "0").succeeds();
        assert_eq!(count_lines(&cluster[0].read("a.log")), [MANY; 3]);
        assert!(bypassed(&cluster) > 3 * MANY - 100);
        for task in 0..3 {
            let mut log = cluster.command(programs::plait());
            log.args(["log", "--raw", "--task", &task.to_string()]).arg(cluster[0].path("a.log"));
            assert_eq!(count_lines(&log.succeeds())[task..], [MANY]);
        }
        wait_until("the lanes of the ended processes are gone", || {
            cluster[0].status().journal.lanes == 0
        });
    }
}

#[test]
fn a_descriptor_can_be_replaced_closed_sought_and_changed() {
    for calls in CALLS {
        let cluster = Cluster::of(1).start();
        scene(&cluster, "descriptors", "a.log").env("CALLS", calls).succeeds();
        assert_eq!(count_lines(&cluster[0].read("a.log")), [40]);
        assert_eq!(count_lines(&cluster[0].read("other")), [0, 20]);
        assert_eq!(cluster[0].read("flags"), format!("ac{}b", "a".repeat(18)));
        assert!(bypassed(&cluster) >= 5 * 12);
    }
}

#[test]
fn an_open_file_is_truncated_read_and_removed_after_the_appends_that_have_returned() {
    let cluster = Cluster::of(2).start();
    let script = "import os, sys
there = sys.argv[1]
f = os.open('f', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def put(byte):
    for _ in range(50): os.write(f, byte)
put(b'a'); os.truncate(there, 0); put(b'b')
assert open(there).read() == 'b' * 50
os.chmod('f', 0o4644); put(b'c'); os.chmod('f', 0o644)
put(b'd'); os.unlink(there); put(b'e')
assert os.fstat(f).st_size == 200, os.fstat(f)";
    let mut python = bypass::command(&cluster, "python3");
    python
        .args(["-Sc", script])
        .arg(cluster[1].path("f"))
        .current_dir(&cluster[0].mountpoint)
        .succeeds();
    assert!((92..=192).contains(&bypassed(&cluster)));
}

#[test]
fn a_long_write_is_not_split_by_records_from_a_lane() {
    let cluster = Cluster::of(1).config("merge.interval = '1ms'").start();
    let script = "import os, threading
f = os.open('f', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def noise():
    for _ in range(100000): os.write(f, b'.')
if os.fork() == 0:
    noise(); os._exit(0)
threading.Thread(target=noise).start()
for _ in range(10):
    os.write(f, b'a' * 3000000); os.write(f, b'.'); os.writev(f, [b'b' * 3000] * 1000); os.write(f, b'.')
os.wait()";
    bypass::command(&cluster, "python3")
        .args(["-Sc", script])
        .current_dir(&cluster[0].mountpoint)
        .succeeds();
    let text = cluster[0].read("f");
    let long: Vec<_> = text.split('.').filter(|run| !run.is_empty()).map(str::len).collect();
    assert_eq!((long, text.len()), (vec![3_000_000; 20], 60_200_020));
    assert!(bypassed(&cluster) > 50_000);
}

/// The same command, after `prefix`.
fn behind(cluster: &Cluster, prefix: &str, command: &Command) -> Command {
    let mut wrapped = bypass::command(cluster, "env");
    wrapped.args(prefix.split(' ')).args(command.get_args().skip(2));
    wrapped.current_dir(&cluster[0].mountpoint);
    wrapped
}

#[test]
fn another_user_gets_a_lane_on_a_site_wide_mount() {
    let cluster = crate::site_wide::site(1);
    cluster[0].bash("touch a.log; chown 1001 a.log").succeeds();
    let threads = scene(&cluster, "threads", "a.log");
    behind(&cluster, "setpriv --reuid 1001 --regid 1001 --clear-groups", &threads).succeeds();
    assert_eq!(count_lines(&cluster[0].read("a.log")), [MANY; 4]);
    assert!(bypassed(&cluster) > MANY);
}

#[test]
fn a_writer_with_another_clock_or_network_or_a_size_limit_goes_through_the_kernel() {
    let cluster = Cluster::of(1).start();
    let prefixes =
        ["unshare -r --time --boottime 1000 --fork", "unshare -r --net", "prlimit --fsize=9000000"];
    for (number, prefix) in prefixes.into_iter().enumerate() {
        let name = format!("{number}.log");
        behind(&cluster, prefix, &scene(&cluster, "turns", &name)).succeeds();
        assert_eq!(count_lines(&cluster[0].read(name)), [MANY]);
    }
    assert_eq!(bypassed(&cluster), 0);
}

#[test]
fn exec_ends_as_a_shell_would() {
    let cluster = Cluster::of(0).prepare();
    fs::write(cluster.root().join("text"), "").unwrap();
    for (program, status) in [("./missing", 127), ("./text", 126)] {
        let mut command = bypass::command(&cluster, program);
        assert!(command.is_refused().contains(program));
        assert_eq!(command.outcome().status.code(), Some(status));
    }
    let outcome = bypass::command(&cluster, "sh").args(["-c", "echo out; exit 3"]).outcome();
    assert_eq!((outcome.status.code(), &*outcome.stdout, &*outcome.stderr), (Some(3), "out\n", ""));
}
