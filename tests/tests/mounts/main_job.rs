//! Append from anywhere; get one file in time order.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, wait_until};

#[test]
fn eight_writers_on_four_ranks_leave_each_record_once_whole_and_in_order() {
    const EDGES: [usize; 10] = [1, 2, 13, 4095, 4096, 4097, 65_536, 131_073, 999_999, 1_000_000];
    const RECORDS: u32 = 300;
    let cluster = Cluster::of(5).start();
    thread::scope(|scope| {
        for id in 0..8 {
            let rank = &cluster[id % 4];
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(id as u64);
                let mut lengths = EDGES.to_vec();
                lengths.resize_with(RECORDS as usize, || {
                    let magnitude = random.u32(0..17);
                    random.usize(1..=1 << magnitude)
                });
                random.shuffle(&mut lengths);
                let (file, mut writer) = (rank.open_append("all.bin"), Writer::new(id));
                lengths.into_iter().for_each(|length| writer.append(&file, length));
            });
        }
    });
    // The fifth rank has never seen the file, and nobody has synced.
    let seen = assert_complete(&cluster[4].path("all.bin"), &[RECORDS; 8]);
    assert!(seen == assert_complete(&cluster[1].path("all.bin"), &[RECORDS; 8]));
    cluster.unmount_all();
    assert!(seen == assert_complete(&cluster.main_file("all.bin"), &[RECORDS; 8]));
}

#[test]
fn two_ranks_appending_in_turn_alternate_exactly() {
    let cluster = Cluster::of(2).start();
    let files = [0, 1].map(|rank| cluster[rank].open_append("turns.bin"));
    let mut writers = [0, 1].map(Writer::new);
    let turns: Vec<usize> = (0..300).map(|turn| turn % 2).collect();
    for &turn in &turns {
        writers[turn].append(&files[turn], 100);
        thread::sleep(Duration::from_millis(2));
    }
    let records = assert_complete(&cluster[0].path("turns.bin"), &[150, 150]);
    let order: Vec<_> = records.iter().map(|record| record.writer).collect();
    assert_eq!(order, turns, "{:?}", cluster[0].status().peers);
}

/// Requires that the lines which start with `prefix` go on with 1 to `count`, in order.
#[track_caller]
fn assert_counts_up(text: &str, prefix: &str, count: usize) {
    let found: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
    assert_eq!(found, (1..=count).map(|n| n.to_string()).collect::<Vec<_>>(), "{prefix}");
}

#[test]
fn bash_appends_from_three_ranks_at_once() {
    let cluster = Cluster::of(3).start();
    cluster.on_every_rank(r#"for n in {1..200}; do echo "rank $RANK line $n" >> run.log; done"#);
    let text = cluster[1].read("run.log");
    assert_eq!(text.lines().count(), 600);
    (0..3).for_each(|rank| assert_counts_up(&text, &format!("rank {rank} line "), 200));
}

#[test]
fn python_logs_from_three_ranks_at_once() {
    let cluster = Cluster::of(3).start();
    let script = r#"python3 -c '
import logging, os
logging.basicConfig(filename="app.log", format="%(levelname)s %(name)s %(message)s")
for n in range(1, 501):
    logging.getLogger("rank" + os.environ["RANK"]).warning("%d", n)
'"#;
    cluster.on_every_rank(script);
    let text = cluster[2].read("app.log");
    assert_eq!(text.lines().count(), 1500);
    (0..3).for_each(|rank| assert_counts_up(&text, &format!("WARNING rank{rank} "), 500));
}

#[test]
fn builds_on_two_ranks_log_what_they_log_on_a_local_disk() {
    let cluster = Cluster::of(2).start();
    let project = cluster.root().join("project");
    fs::create_dir(&project).unwrap();
    let makefile = "$(NAME): $(NAME)-main.o $(NAME)-part.o\n\t$(CC) -o $@ $^\n\
        $(NAME)-%.o: %.c\n\t$(CC) -Wall -c -o $@ $<\n";
    fs::write(project.join("Makefile"), makefile).unwrap();
    fs::write(project.join("main.c"), "int part(void);\nint main(void) { return part(); }\n")
        .unwrap();
    fs::write(project.join("part.c"), "int part(void) { int unused; return 0; }\n").unwrap();
    let build = |log: &str| {
        let make = format!("env -u MAKEFLAGS make -B -C '{}'", project.display());
        cluster.on_every_rank(&format!("{make} NAME=rank$RANK >> {log} 2>&1"));
    };
    build("build.log");
    build("../local$RANK.out");

    let local = |rank| fs::read_to_string(cluster.root().join(format!("local{rank}.out"))).unwrap();
    let (merged, local) = (cluster[0].read("build.log"), [0, 1].map(local));
    assert!(merged.contains("unused variable"), "{merged}");
    for log in &local {
        let mut rest = merged.lines();
        assert!(log.lines().all(|line| rest.any(|next| next == line)), "{merged}\nlacks\n{log}");
    }
    assert_eq!(merged.len(), local.concat().len());
}

#[test]
fn tail_follows_a_writer_on_another_rank() {
    let cluster = Cluster::of(2).start();
    let mut file = cluster[0].open_append("live.log");
    let seen = cluster.root().join("seen");
    let mut tail = cluster[1].command("tail");
    tail.args(["-n", "+1", "-s", "0.05", "-f"]).arg(cluster[1].path("live.log"));
    let mut tail = tail.stdout(File::create(&seen).unwrap()).spawn().unwrap();
    let mut written = String::new();
    for n in 0..4 {
        let line = format!("line {n}\n");
        std::io::Write::write_all(&mut file, line.as_bytes()).unwrap();
        written += &line;
        wait_until(&format!("tail shows line {n}"), || {
            fs::read_to_string(&seen).unwrap() == written
        });
    }
    tail.kill().unwrap();
    tail.wait().unwrap();
}

#[test]
fn a_large_epoch_uses_several_builders_and_both_rails() {
    const TOTAL: u64 = 4 * 8 * 1_000_000;
    // The long interval leaves the merge to the sync, so that the epoch is a large one.
    let cluster = Cluster::of(4).config("merge.interval = '1min'").start();
    let files: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("big.bin")).collect();
    let mut writers = [0, 1, 2, 3].map(Writer::new);
    for _ in 0..8 {
        writers.iter_mut().zip(&files).for_each(|(writer, file)| writer.append(file, 1_000_000));
    }
    files.iter().for_each(|file| file.sync_all().unwrap());
    assert_complete(&cluster.main_file("big.bin"), &[8; 4]);

    let statuses: Vec<_> = cluster.ranks.iter().map(|rank| rank.status()).collect();
    let aggregated: Vec<_> = statuses.iter().map(|s| s.counters.aggregated_bytes).collect();
    assert!(aggregated.iter().sum::<u64>() >= TOTAL, "{aggregated:?}");
    assert!(aggregated.iter().filter(|&&bytes| bytes >= 1 << 20).count() >= 2, "{aggregated:?}");
    for rail in 0..2 {
        let sent: u64 = statuses.iter().map(|status| status.rails[rail].sent_bytes).sum();
        assert!(sent >= 1 << 20, "rail {rail} carried {sent} bytes: {statuses:#?}");
    }
}

#[test]
fn fsync_puts_the_records_in_the_main_file() {
    let cluster = Cluster::of(2).start();
    let files = [0, 1].map(|rank| cluster[rank].open_append("synced.bin"));
    let mut writers = [0, 1].map(Writer::new);
    for turn in [0, 1, 1, 0, 1, 0] {
        writers[turn].append(&files[turn], 777);
        files[turn].sync_all().unwrap();
        let counts = writers.each_ref().map(Writer::written);
        let records = assert_complete(&cluster[turn].backing.join("synced.bin"), &counts);
        assert_eq!(records.last().unwrap().writer, turn);
    }
}

#[test]
fn writers_go_on_through_a_journal_smaller_than_their_output() {
    let cluster = Cluster::of(2).config("journal.max_size = '8MiB'").start();
    thread::scope(|scope| {
        for (id, rank) in cluster.ranks.iter().enumerate() {
            scope.spawn(move || {
                let (file, mut writer) = (rank.open_append("long.bin"), Writer::new(id));
                (0..100).for_each(|_| writer.append(&file, 250_000));
            });
        }
    });
    cluster.unmount_all();
    assert_complete(&cluster.main_file("long.bin"), &[100, 100]);
}
