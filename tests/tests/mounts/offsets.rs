//! Writes without `O_APPEND`: taken for appends where they are meant so, and never moved where they are not.

use std::fs::{self, File};
use std::io::{ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use plaitfs_tests::{Cluster, Rank, Run};

const SHARED: &str = "files = [{ match = '*.dat', pointer = 'shared' }]";

fn open(rank: &Rank, name: &str) -> File {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).open(rank.path(name)).unwrap()
}

fn block(number: u64) -> String {
    format!("{number:099}\n")
}

#[test]
fn writes_to_disjoint_places_land_there_in_any_order() {
    let cluster = Cluster::of(3).config(SHARED).start();
    for (seed, kind) in (0..24).zip(["dat", "out"].into_iter().cycle()) {
        let (name, mut random) = (format!("{seed}.{kind}"), fastrand::Rng::with_seed(seed));
        let files: Vec<_> = cluster.ranks.iter().map(|rank| open(rank, &name)).collect();
        // Each rank has one block, a run of them, or every third.
        let (count, run) = [(3, 1), (9, 3), (9, 1)][seed as usize % 3];
        let blocks = |rank| (0..count).filter(move |number| number / run % 3 == rank);
        let write = |number: u64| {
            let file = &files[(number / run % 3) as usize];
            file.write_all_at(block(number).as_bytes(), number * 100).unwrap()
        };
        if seed < 12 {
            let mut order: Vec<_> = (0..count).collect();
            random.shuffle(&mut order);
            order.into_iter().for_each(write);
        } else {
            std::thread::scope(|scope| {
                (0..3).for_each(|rank| drop(scope.spawn(move || blocks(rank).for_each(write))))
            });
        }
        assert_eq!(cluster[0].read(&name), (0..count).map(block).collect::<String>(), "{name}");
    }
    assert!(cluster.ranks.iter().all(|rank| rank.status().warnings.is_empty()));
}

#[test]
fn a_seek_back_is_refused_once_the_descriptors_bytes_were_moved() {
    let cluster = Cluster::of(2).start();
    let [mut first, mut second] = [0, 1].map(|rank| open(&cluster[rank], "a.log"));
    first.write_all(b"first\n").and_then(|()| first.sync_all()).unwrap();
    second.write_all(b"second\n").unwrap();
    assert_eq!(second.write_all_at(b"S", 0).unwrap_err().kind(), ErrorKind::NotSeekable);
    assert!(cluster[1].status().warnings[0].contains("pointer = \"private\""));
    first.write_all_at(b"F", 0).unwrap();
    assert_eq!(cluster[1].read("a.log"), "First\nsecond\n");
}

#[test]
fn a_writer_that_was_moved_goes_on_appending_after_the_file_is_rewritten() {
    let cluster = Cluster::of(2).start();
    let mut file = open(&cluster[0], "a.log");
    file.write_all(b"before the rotation\n").unwrap();
    fs::write(cluster[1].path("a.log"), "header\n").unwrap();
    file.write_all(b"after\n").unwrap();
    assert_eq!(cluster[1].read("a.log"), "header\nafter\n");
}

#[test]
fn only_text_at_the_end_of_a_log_that_was_not_truncated_is_an_append() {
    let cluster = Cluster::of(2).start();
    let created = File::create(cluster[0].path("new.log")).unwrap();
    let others = ["a.out", "a.txt", "a.err"].map(|name| (name, open(&cluster[0], name)));
    for (name, mut file) in others.into_iter().chain([("new.log", created)]) {
        cluster[1].append(name, "1234\n");
        file.write_all(if name == "a.out" { b"\x7f\0" } else { b"ab" }).unwrap();
        drop(file);
        let wanted = match name {
            "a.out" => "\x7f\x0034\n",
            "a.err" => "1234\nab",
            _ => "ab34\n",
        };
        // The order of two ranks' appends is certain only if something came between them.
        let text = cluster[1].read(name);
        assert!(text == wanted || (name == "a.err" && text == "ab1234\n"), "{name}: {text:?}");
    }
}

#[test]
fn random_writes_seeks_and_truncations_of_a_log_on_one_rank_are_as_on_a_local_file() {
    let cluster = Cluster::of(1).start();
    for seed in 0..40 {
        let (name, mut random) = (format!("{seed}.log"), fastrand::Rng::with_seed(seed));
        let (local, start) = (cluster.root().join(&name), "old\n".repeat(random.usize(..3)));
        fs::write(&local, &start).and_then(|()| fs::write(cluster[0].path(&name), start)).unwrap();
        let reference = File::options().write(true).open(&local).unwrap();
        let mut files = [reference, open(&cluster[0], &name)];
        for step in 0..12 {
            let (choice, place) = (random.u8(..10), random.u64(..30));
            let text = format!("{step}{}", if random.bool() { "\n" } else { " " });
            let outcomes = files.each_mut().map(|file| match choice {
                0 => file.seek(SeekFrom::Start(place)),
                1 => file.set_len(place).map(|()| 0),
                2 => file.stream_position().and_then(|len| file.set_len(len)).map(|()| 0),
                3 | 4 => file.seek(SeekFrom::End(0)),
                _ => file.write(text.as_bytes()).map(|len| len as u64),
            });
            let [wanted, got] = outcomes.map(Result::unwrap);
            assert_eq!(got, wanted, "step {step} of {name}");
        }
        drop(files);
        assert_eq!(cluster[0].read(&name), fs::read_to_string(local).unwrap(), "{name}");
    }
}

#[test]
fn ranks_that_overwrite_each_others_output_are_told_which_rule_to_add() {
    let cluster = Cluster::of(2).start();
    let [mut first, mut second] = [0, 1].map(|rank| open(&cluster[rank], "e[1].dat"));
    first.write_all(b"from the first\n").unwrap();
    second.write_all(b"second\n").unwrap();
    assert_eq!(cluster[0].read("e[1].dat"), "second\ne first\n");
    let rule = r#"files = [{ match = "e[[]1[]].dat", pointer = "shared" }]"#;
    assert!(cluster[1].plait("status").succeeds().contains(rule));

    let script = "import os, sys
own, other = (os.open(path, os.O_WRONLY | os.O_CREAT) for path in ['flag.bin', sys.argv[1]])
for file, record in (other, b'\\1\\1'), (own, b'\\2\\2'): os.pwritev(file, [record], 0, os.RWF_APPEND)";
    let mut writer = cluster[0].bash("python3 -c \"$SCRIPT\" \"$OTHER\"");
    writer.env("SCRIPT", script).env("OTHER", cluster[1].path("flag.bin")).succeeds();
    assert!(matches!(&cluster[0].status().warnings[..], [only] if only.contains("flag.bin")));
}
