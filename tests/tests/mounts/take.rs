//! The shared read pointer: `plait take`, and `.plait/take`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Command;
use std::thread;

use plaitfs_client::{Amount, File, Group, Mode, Share};
use plaitfs_tests::{Cluster, Rank, Run, programs, wait_until};

/// Runs `script` on a rank's mount, with `take` standing for `plait take`.
fn shell(rank: &Rank, script: &str) -> Command {
    let mut command = rank.bash(&format!("take() {{ \"$PLAIT\" take \"$@\"; }}\n{script}"));
    command.env("PLAIT", programs::plait());
    command
}

fn numbers(outputs: &[String]) -> Vec<u32> {
    let mut numbers: Vec<u32> =
        outputs.concat().lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    numbers
}

#[test]
fn each_line_goes_to_exactly_one_caller_in_the_cluster() {
    let cluster = Cluster::of(3).start();
    shell(&cluster[0], "mkdir d; seq 600 >> 'd/the jobs'").succeeds();
    let scripts = [
        "while take -n 7 'd/the jobs'; do :; done",
        "while read -r job; do echo $job; done < '.plait/take/d/the jobs'",
        "cat '.plait/take/d/the jobs'",
    ];
    let workers = cluster.ranks.iter().flat_map(|rank| scripts.map(|script| shell(rank, script)));
    let workers: Vec<_> =
        workers.map(|mut worker| thread::spawn(move || worker.succeeds())).collect();
    let outputs: Vec<String> = workers.into_iter().map(|worker| worker.join().unwrap()).collect();
    assert_eq!(numbers(&outputs), Vec::from_iter(1..=600));
}

#[test]
fn units_positions_and_statuses_are_as_documented() {
    let cluster = Cluster::of(2).start();
    ["a\nb\n", "c", "d\ne\n", "f\n"].iter().for_each(|record| cluster[1].append("q", record));
    let script = "take q --position; take q --records; take q --position; take q --bytes -n 2; echo
        take q --records; take q -n 5; take q || echo status $?; take q --seek 2; take q
        take q --seek 1KiB; take q || echo status $?";
    assert_eq!(
        shell(&cluster[0], script).succeeds(),
        "0\na\nb\n4\ncd\n\ne\nf\nstatus 1\nb\nstatus 1\n"
    );
    for arguments in [
        "missing",
        ".",
        "../plait.toml",
        "q -n 0",
        "q --records --bytes",
        "q --seek 0; take q > /dev/full",
    ] {
        let outcome = shell(&cluster[0], &format!("take {arguments}")).outcome();
        assert_eq!(outcome.status.code(), Some(2), "{arguments}: {outcome:?}");
    }
}

#[test]
fn a_last_line_with_no_newline_waits_for_its_writer_to_close() {
    let cluster = Cluster::of(2).start();
    let mut writer = cluster[1].open_append("q");
    writer.write_all(b"one\ntw").unwrap();
    assert_eq!(shell(&cluster[0], "take q -n 5; take q || echo none").succeeds(), "one\nnone\n");
    writer.write_all(b"o\nthree").unwrap();
    drop(writer);
    let mut taken = String::new();
    wait_until("the last line is taken", || {
        taken += &shell(&cluster[0], "take q -n 5").outcome().stdout;
        taken == "two\nthree"
    });
    let script = "printf 'x\\ny' >> r; while read -r job; do echo \"<$job>\"; done < .plait/take/r";
    assert_eq!(shell(&cluster[0], script).succeeds(), "<x>\n<y>\n");
}

#[test]
fn follow_waits_for_as_many_whole_lines_as_were_asked_for() {
    let cluster = Cluster::of(2).start();
    cluster[1].append("q", "one\ntw");
    let mut follower = shell(&cluster[0], "take q --follow -n 2");
    let follower = thread::spawn(move || follower.succeeds());
    wait_until("it has the first", || shell(&cluster[1], "take q --position").succeeds() == "4\n");
    cluster[1].append("q", "o\nthree\n");
    assert_eq!(follower.join().unwrap(), "one\ntwo\n");
}

#[test]
fn the_pointer_survives_kills_remounts_and_renames() {
    let cluster = Cluster::of(2).start();
    assert_eq!(shell(&cluster[0], "seq 9 > q; take q").succeeds(), "1\n");
    cluster[0].kill();
    assert_eq!(shell(&cluster[1], "take q; mv q r; take r").succeeds(), "2\n3\n");
    cluster[1].unmount();
    cluster[0].start();
    assert_eq!(shell(&cluster[0], "take r").succeeds(), "4\n");
}

#[test]
fn no_line_is_taken_twice_while_ranks_are_killed() {
    let cluster = Cluster::of(2).start();
    shell(&cluster[0], "seq 1000000 > q").succeeds();
    let position =
        |rank| shell(rank, "take q --position").succeeds().trim().parse::<u64>().unwrap();
    let mut outputs = Vec::new();
    for _ in 0..3 {
        let before = position(&cluster[0]);
        let workers = cluster.ranks.iter().map(|rank| shell(rank, "cat .plait/take/q"));
        let workers: Vec<_> = workers.map(|mut one| thread::spawn(move || one.outcome())).collect();
        wait_until("lines are being taken", || position(&cluster[0]) > before + 200);
        cluster.ranks.iter().for_each(Rank::kill);
        outputs.extend(workers.into_iter().map(|worker| worker.join().unwrap().stdout));
        cluster.start_all();
    }
    outputs.push(shell(&cluster[0], "take q").succeeds());
    let taken = numbers(&outputs);
    assert!(taken.windows(2).all(|pair| pair[0] < pair[1]), "a line was taken twice");
    let dropped = *taken.last().unwrap() as usize - taken.len();
    assert!(dropped <= 6, "6 kills dropped {dropped} lines");
}

#[test]
fn new_contents_are_taken_from_their_start() {
    let cluster = Cluster::of(2).start();
    for refill in
        ["seq 3 > q", "seq 3 > q", "rm q; seq 3 >> q", ": > q; seq 3 >> q", "seq 3 > new; mv new q"]
    {
        shell(&cluster[0], refill).succeeds();
        assert_eq!(shell(&cluster[1], "take q -n 2").succeeds(), "1\n2\n", "{refill}");
    }
    assert_eq!(shell(&cluster[0], "truncate -s 2 q; echo 7 >> q; take q; rm q").succeeds(), "7\n");
    let pointers = || fs::read_dir(cluster.main_file(".plait/pointers")).unwrap().count();
    assert_eq!(pointers(), 0);

    shell(&cluster[0], "for q in kept gone; do seq 3 > $q; take $q; done").succeeds();
    cluster.unmount_all();
    fs::remove_file(cluster.main_file("gone")).unwrap();
    cluster.command(programs::plait()).arg("gc").arg(&cluster[0].backing).succeeds();
    assert_eq!(pointers(), 1);
    cluster[0].start();
    assert_eq!(shell(&cluster[0], "take kept").succeeds(), "2\n");
}

#[test]
fn a_refill_never_tears_a_line_that_was_already_taken() {
    let cluster = Cluster::of(2).start();
    let fill = |letter: &str, len: usize| {
        fs::write(cluster[1].path("q"), letter.repeat(len) + "\n").unwrap()
    };
    for (len, survives) in [(100, true), (3 << 20, false)] {
        fill("a", len);
        let (mut queue, mut line) =
            (fs::File::open(cluster[0].path(".plait/take/q")).unwrap(), vec![0]);
        queue.read_exact(&mut line).unwrap();
        fill("b", len);
        let mut queue = BufReader::new(queue);
        assert_eq!(queue.read_until(b'\n', &mut line).is_ok(), survives);
        assert!(!line.contains(&b'b') && survives == (line.len() == len + 1));
        line.clear();
        queue.read_until(b'\n', &mut line).unwrap();
        assert!(line == ("b".repeat(len) + "\n").as_bytes());
    }
    let script = "head -c 3M /dev/zero > q
        take q --bytes -n 3MiB | { head -c 1 > /dev/null; yes | head -c 3M > q || true; tr -d '\\0'; }";
    let outcome = shell(&cluster[0], script).outcome();
    assert!(
        outcome.stdout.is_empty() && outcome.stderr.contains("truncated"),
        "{:.200}",
        outcome.stderr
    );
}

#[test]
fn a_removed_queue_is_not_handed_out_again() {
    let cluster = Cluster::of(2).start();
    shell(&cluster[0], "seq 3 > q").succeeds();
    let open = |rank: &Rank| {
        File::open(rank.path("q"), Mode::Read).unwrap().in_group(Group::new(0, 1).unwrap())
    };
    let files: Vec<_> = cluster.ranks.iter().map(open).collect();
    assert_eq!(files[0].read_shared(Amount::Lines(1)).unwrap(), b"1\n");
    fs::remove_file(cluster[0].path("q")).unwrap();
    for file in &files {
        // On NFS the file lives on, under a hidden name.
        for taken in [file.read_shared(Amount::Lines(1)), file.read_ordered(Share::Bytes(2))] {
            assert!(!taken.is_ok_and(|bytes| bytes.starts_with(b"1")));
        }
    }
}

#[test]
fn no_walk_consumes_a_queue_and_nothing_can_be_changed_there() {
    let cluster = Cluster::of(1).start();
    let script = r#"mkdir d; seq 3 > d/q; ln -s "$PWD/d/q" link
        for top in . .plait .plait/take .plait/take/d; do
            grep -r x $top || true; tar cf - $top | cat; find $top -type f -exec cat {} +; ls -laR $top
        done > /dev/null
        cd .plait/take; stat -c '%F %a' d/q
        for change in 'echo x >> d/q' ': > d/q' 'rm -f d/q' 'mv d/q e' 'mkdir e' 'chmod 0 d/q' 'cat link' 'cat ../key' 'take d/q'; do
            if (eval "$change") 2> /dev/null; then echo "$change worked"; fi
        done
        head -n 1 d/q; cat ../../d/q; take ../../d/q"#;
    assert_eq!(shell(&cluster[0], script).succeeds(), "regular empty file 444\n1\n1\n2\n3\n2\n");
}

#[test]
fn takers_that_share_a_move_each_get_what_they_asked_for() {
    use plaitfs_client::{Amount, File, Mode};
    let cluster = Cluster::of(2).start();
    let queue: String = (0..20_000).map(|number| format!("{number:07}\n")).collect();
    std::fs::write(cluster[0].path("queue"), &queue).unwrap();
    let taker = |number: usize| {
        let file = File::open(cluster[number % 2].path("queue"), Mode::Read).unwrap();
        let (mut random, mut taken) = (fastrand::Rng::with_seed(number as u64), Vec::new());
        loop {
            // The largest is too long to come with its answer.
            let lines = if random.u32(..500) == 0 { 2000 } else { random.u64(1..4) };
            let amount =
                if random.bool() { Amount::Lines(lines) } else { Amount::Bytes(8 * lines) };
            let before = taken.len();
            if file.read_shared_to(amount, &mut taken).unwrap() == 0 {
                return taken;
            }
            assert!(taken.len() - before == 8 * lines as usize || taken.ends_with(b"0019999\n"));
        }
    };
    let taken: Vec<_> = std::thread::scope(|scope| {
        let takers: Vec<_> = (0..32).map(|number| scope.spawn(move || taker(number))).collect();
        takers.into_iter().flat_map(|taker| taker.join().unwrap()).collect()
    });
    let mut lines: Vec<_> = taken.chunks(8).collect();
    lines.sort();
    assert!(lines.concat() == queue.as_bytes(), "not every line was taken once");
}
