//! Records stay whole, however real programs cut their output into writes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, IoSlice, Write};
use std::os::unix::fs::OpenOptionsExt;

use plaitfs_tests::programs::plait;
use plaitfs_tests::{Cluster, Run, bypass, wait_until};
use rustix::fs::{OFlags, fcntl_setfl};

const LINES: usize = 3000;

/// Requires the lines `RANK,NUMBER,padding`, from 1 to `count` in order for each of three ranks.
#[track_caller]
fn assert_lines_whole(text: &str, count: usize) {
    let mut seen = BTreeMap::new();
    for line in text.lines() {
        let rank = line.split(',').next().unwrap();
        let next = seen.entry(rank).or_insert(0);
        *next += 1;
        assert_eq!(line, format!("{rank},{next},padding"));
    }
    assert_eq!(seen.into_values().collect::<Vec<_>>(), [count; 3]);
}

#[test]
fn buffered_and_unbuffered_programs_tear_no_line() {
    let cluster = Cluster::of(3).start();
    let stdio = r#"#include <stdio.h>
        #include <stdlib.h>
        int main(int argc, char **argv) {
            static char buffer[1000];
            FILE *f = fopen("stdio.log", "a");
            setvbuf(f, buffer, _IOFBF, sizeof buffer);
            for (int i = 1; i <= atoi(argv[2]); i++) fprintf(f, "%s,%d,padding\n", argv[1], i);
            return fclose(f);
        }"#;
    fs::write(cluster.root().join("stdio.c"), stdio).unwrap();
    cluster.command("cc").args(["-o", "stdio", "stdio.c"]).succeeds();
    let script = r#"seq -f "$RANK,%g,padding" $N > $ROOT/big$RANK
        $ROOT/stdio $RANK $N
        awk '{ print >> "awk.csv" }' $ROOT/big$RANK
        dd if=$ROOT/big$RANK bs=777 status=none | tee -a tee.log > /dev/null
        cat $ROOT/big$RANK >> cat.log
        dd if=$ROOT/big$RANK of=dd.csv bs=333 oflag=append conv=notrunc status=none
        python3 -u -c "for i in range($N): print($RANK, i + 1, 'padding', sep=',')" >> python.log
        sed 's/$/\r/' $ROOT/big$RANK | dd of=crlf.csv bs=50 iflag=fullblock oflag=append conv=notrunc status=none"#;
    cluster.on_every_rank(&format!("N={LINES}\n{script}"));
    for name in ["stdio.log", "awk.csv", "tee.log", "cat.log", "dd.csv", "python.log", "crlf.csv"] {
        assert_lines_whole(&cluster[0].read(name), LINES);
    }
    bypass::assert_taken_if_preloaded(&cluster);
}

#[test]
fn gzip_members_from_three_ranks_make_a_valid_archive() {
    let cluster = Cluster::of(3).start();
    cluster.on_every_rank(
        "for i in 1 2 3; do head -c 1500000 /dev/urandom | gzip -1 -c >> all.gz; done",
    );
    assert_eq!(cluster[1].bash("gzip -t all.gz; zcat all.gz | wc -c").succeeds(), "13500000\n");
}

#[test]
fn fortran_loses_no_line_in_a_log_or_with_a_shared_pointer() {
    let cluster = Cluster::of(3)
        .config("[[files]]\nmatch = '*.dat'\nrecords = 'lines'\npointer = 'shared'")
        .start();
    let program = "character(8) :: rank, name
        call get_command_argument(1, rank)
        call get_command_argument(2, name)
        do round = 0, 29
          open(10, file=name, position='append')
          do i = 1, 10
            write(10, '(A,\",\",I0,\",padding\")') trim(rank), int(round) * 10 + i
          end do
          close(10)
        end do
        end";
    fs::write(cluster.root().join("append.f90"), program).unwrap();
    cluster.command("gfortran").args(["-w", "-o", "append", "append.f90"]).succeeds();
    for name in ["out.dat", "run.log"] {
        cluster.on_every_rank(&format!("$ROOT/append $RANK {name}"));
        assert_lines_whole(&cluster[2].read(name), 300);
    }
}

#[test]
fn buffers_of_text_tear_no_line_under_any_name_unless_a_rule_says_writes() {
    let cluster = Cluster::of(3).config("files = [{ match = 'raw', records = 'writes' }]").start();
    cluster.on_every_rank(&format!(
        r#"seq -f "$RANK,%g,padding" {LINES} > $ROOT/big$RANK
        dd if=$ROOT/big$RANK of=log.lammps bs=4096 oflag=append conv=notrunc status=none
        awk '{{ print >> "out.dat" }}' $ROOT/big$RANK"#
    ));
    for name in ["log.lammps", "out.dat"] {
        assert_lines_whole(&cluster[0].read(name), LINES);
    }
    let buffer = "line\n".repeat(1000)[..4096].to_owned();
    let (mut lone, mut raw) = (cluster[0].open_append("lone"), cluster[0].open_append("raw"));
    for (name, file) in [("lone", &mut lone), ("raw", &mut raw)] {
        file.write_all(buffer.as_bytes()).unwrap();
        cluster[1].append(name, "other\n");
    }
    assert_eq!(cluster[2].read("lone"), "other\n");
    assert!(cluster[2].read("raw").contains(&buffer));
    drop(lone);
    assert_eq!(cluster[2].read("lone"), format!("other\n{buffer}"), "a lone write is never split");
    bypass::assert_taken_if_preloaded(&cluster);
}

#[test]
fn a_command_ends_the_line_that_its_script_began() {
    let cluster = Cluster::of(1).start();
    let script = r#"for i in $(seq 20); do printf "run $i: "; /bin/echo ok; done
        printf 'a '; env printf 'b '; echo c
        printf 'piped: '; echo deep | (cat; true) | cat"#;
    for shell in ["bash", "dash"] {
        let mut command = cluster[0].bash(&format!("{shell} -c \"$SCRIPT\" >> {shell}.out"));
        command.env("SCRIPT", script).succeeds();
        let runs: String = (1..=20).map(|number| format!("run {number}: ok\n")).collect();
        let wanted = runs + "a b c\npiped: deep\n";
        assert_eq!(cluster[0].read(format!("{shell}.out")), wanted);
    }
}

#[test]
fn a_child_does_not_end_the_line_in_which_its_parents_buffer_ended() {
    let cluster = Cluster::of(1).start();
    let script = "import os
os.write(1, b'x' * 4090 + b'\\nhalf ')
os.system('echo child')
os.write(1, b'line\\n')";
    cluster[0].bash("python3 -c \"$SCRIPT\" >> a.log").env("SCRIPT", script).succeeds();
    assert_eq!(cluster[0].read("a.log")[4091..], *"child\nhalf line\n");
}

#[test]
fn records_that_last_until_a_close_outgrow_the_journal_and_stay_whole() {
    let cluster = Cluster::of(2).config("journal.max_size = '8MiB'").start();
    let mut files: Vec<_> = (0..12).map(|n| cluster[n % 2].open_append("all.gz")).collect();
    let lengths = |number: usize| if number == 0 { 40 << 20 } else { 2 << 20 };
    for round in 0..lengths(0) >> 16 {
        let unfinished = files.iter_mut().enumerate().filter(|(n, _)| round << 16 < lengths(*n));
        unfinished.for_each(|(n, file)| file.write_all(&[n as u8; 1 << 16]).unwrap());
    }
    assert_eq!(fs::read(cluster[1].path("all.gz")).unwrap(), [0; 0]);
    drop(files);
    let mut found = runs(&cluster[1].path("all.gz"));
    found.sort();
    assert_eq!(found, (0..12).map(|n| (n as u8, lengths(n))).collect::<Vec<_>>());
    cluster.command(plait()).arg("verify").arg(cluster[0].path("all.gz")).succeeds();
    bypass::assert_taken_if_preloaded(&cluster);
    cluster.unmount_all();
    assert_eq!(fs::read_dir(cluster.main_file(".plait/spills")).unwrap().count(), 0);
}

/// The length of each run of equal bytes.
fn runs(path: &std::path::Path) -> Vec<(u8, usize)> {
    fs::read(path).unwrap().chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect()
}

#[test]
fn a_write_or_writev_that_the_kernel_splits_is_one_record() {
    let cluster = Cluster::of(2).config("merge.interval = '1ms'").start();
    let (long, noise) = (cluster[0].open_append("mixed"), cluster[1].open_append("mixed"));
    let lengths = [256 << 20, 1_044_481, 2 * 1_044_481, 1000 * 7, 1000 * 3000];
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for (byte, len) in (1..).zip(lengths) {
                let bytes = vec![byte; len];
                let pieces: Vec<IoSlice> = bytes
                    .chunks(if byte > 3 { len / 1000 } else { len })
                    .map(IoSlice::new)
                    .collect();
                assert_eq!((&long).write_vectored(&pieces).unwrap(), len);
            }
        });
        // This ends whatever call is open, which is right only while the kernel keeps the two apart.
        scope.spawn(|| (0..20).for_each(|_| long.sync_data().unwrap()));
        while !writer.is_finished() {
            (&noise).write_all(&[0]).unwrap();
        }
    });
    let mut found = runs(&cluster[1].path("mixed"));
    found.retain(|(byte, _)| *byte != 0);
    assert_eq!(found, (1..).zip(lengths).collect::<Vec<_>>());
    bypass::assert_taken_if_preloaded(&cluster);
}

#[test]
fn a_record_past_a_limit_is_refused_and_leaves_no_fragment() {
    let cluster = Cluster::of(1).config("journal.max_size = '8MiB'").start();
    let mut file = cluster[0].open_append("data");
    file.write_all(&[1; 10]).unwrap();
    assert_eq!(file.write_all(&vec![2; 9 << 20]).unwrap_err().kind(), ErrorKind::FileTooLarge);
    file.write_all(&[3; 10]).unwrap();
    assert_eq!(runs(&cluster[0].path("data")), [(1, 10), (3, 10)]);

    cluster[0].bash("echo kept | gzip >> a.gz").succeeds();
    let outcome = cluster[0].bash("dd if=/dev/zero bs=9M count=1 >> a.gz").outcome();
    assert!(outcome.stderr.contains("File too large"), "{outcome:?}");
    assert_eq!(cluster[0].bash("zcat a.gz").succeeds(), "kept\n");
}

#[test]
fn a_writer_that_stalls_or_dies_in_a_record_holds_up_nobody() {
    let cluster = Cluster::of(2).start();
    let script = "import os, time\nos.write(1, b'half')\nopen('written', 'w')\ntime.sleep(600)";
    let mut stalled = cluster
        .command("python3")
        .args(["-c", script])
        .stdout(cluster[0].open_append("a.log"))
        .spawn()
        .unwrap();
    wait_until("half a line is written", || cluster.root().join("written").exists());
    cluster[0].append("a.log", "same rank\n");
    assert_eq!(cluster[1].read("a.log"), "same rank\n");
    stalled.kill().unwrap();
    stalled.wait().unwrap();
    assert_eq!(cluster[1].read("a.log"), "same rank\nhalf");
}

#[test]
fn synchronous_writes_are_in_the_main_file_when_they_return() {
    let cluster = Cluster::of(1).start();
    for (name, flag) in [("sync.log", 0o4_010_000), ("dsync.log", 0o10_000)] {
        let mut file = File::options()
            .append(true)
            .create(true)
            .custom_flags(flag)
            .open(cluster[0].path(name))
            .unwrap();
        let mut expected = Vec::<u8>::new();
        for bytes in
            [&b"no newline"[..], &[b'x'; 5000], &vec![b'y'; 1_044_481], &vec![b'z'; 3 << 20]]
        {
            file.write_all(bytes).unwrap();
            expected.extend(bytes);
            assert!(
                fs::read(cluster.main_file(name)).unwrap() == expected,
                "after {} bytes",
                bytes.len()
            );
        }
    }
}

#[test]
fn setting_and_clearing_o_append_takes_effect_at_the_next_write() {
    let cluster = Cluster::of(2).start();
    let mut file = File::create(cluster[0].path("f")).unwrap();
    file.write_all(b"aaa").unwrap();
    cluster[1].append("f", "bbb");
    assert_eq!(cluster[0].read("f"), "aaabbb");
    fcntl_setfl(&file, OFlags::APPEND).unwrap();
    file.write_all(b"ccc").unwrap();
    fcntl_setfl(&file, OFlags::empty()).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"XX", 5).unwrap();
    assert_eq!(cluster[1].read("f"), "aaabbXXcc");
}

#[test]
fn a_process_can_exec_straight_after_a_write_that_may_have_been_split() {
    let cluster = Cluster::of(1).config("merge.interval = '1ms'").start();
    let script = "import os\nos.write(os.open('e', os.O_WRONLY | os.O_APPEND | os.O_CREAT), b'x' * 5000)\nos.execvp('true', ['true'])";
    cluster[0]
        .bash("for i in $(seq 10); do python3 -Sc \"$SCRIPT\"; done")
        .env("SCRIPT", script)
        .succeeds();
    assert_eq!(runs(&cluster[0].path("e")), [(b'x', 50_000)]);
}

#[test]
fn an_asynchronous_write_is_merged_while_its_thread_sleeps_or_computes() {
    let cluster = Cluster::of(1).config("merge.interval = '1ms'").start();
    let program = r#"#include <linux/aio_abi.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            static char bytes[5000];
            struct iocb block = {.aio_fildes = 1, .aio_lio_opcode = IOCB_CMD_PWRITE,
                .aio_buf = (unsigned long)bytes, .aio_nbytes = sizeof bytes}, *blocks = &block;
            aio_context_t context = 0;
            if (syscall(SYS_io_setup, 1, &context) || syscall(SYS_io_submit, context, 1, &blocks) != 1)
                return 1;
            for (;;) if (argv[1][0] == 's') pause();
        }"#;
    fs::write(cluster.root().join("aio.c"), program).unwrap();
    cluster.command("cc").args(["-o", "aio", "aio.c"]).succeeds();
    for name in ["sleeps", "computes"] {
        let mut writer = cluster.command(cluster.root().join("aio"));
        let mut writer = writer.arg(name).stdout(cluster[0].open_append(name)).spawn().unwrap();
        wait_until("the record is merged", || {
            fs::read(cluster[0].path(name)).unwrap().len() == 5000
        });
        assert!(writer.try_wait().unwrap().is_none());
        writer.kill().and_then(|()| writer.wait()).unwrap();
    }
}

#[test]
fn a_reader_on_another_rank_sees_a_write_that_might_have_had_more_pieces() {
    let cluster = Cluster::of(2).start();
    let mut file = cluster[0].open_append("f");
    for count in 1..=50 {
        file.write_all(&[b'x'; 1000]).unwrap();
        assert_eq!(cluster[1].read("f").len(), count * 1000);
    }
}
