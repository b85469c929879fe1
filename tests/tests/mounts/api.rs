//! The Rust API, where its own examples stop.

use std::fs;
use std::thread;

use plaitfs_client::{Amount, Error, File, Group, Mode, Share, View};
use plaitfs_tests::{Cluster, wait_until};

fn group(task: u32, tasks: u32) -> Group {
    Group::new(task, tasks).unwrap()
}

#[test]
fn misuse_is_a_typed_error() {
    let cluster = Cluster::of(1).start();
    let path = cluster[0].path("f");
    let writer = File::open(&path, Mode::Write).unwrap().in_group(group(0, 2));
    assert!(matches!(writer.read_at(&mut [0], 0), Err(Error::WriteOnly)));
    assert!(matches!(writer.read_at_all(&mut [0], 0), Err(Error::WriteOnly)));
    assert!(matches!(writer.read_ordered(Share::Even), Err(Error::WriteOnly)));
    assert!(matches!(writer.start_read_shared(Amount::Lines(1)), Err(Error::WriteOnly)));
    let mut reader = File::open(&path, Mode::Read).unwrap().in_group(group(0, 2));
    assert!(matches!(reader.write_shared(b"x"), Err(Error::ReadOnly)));
    assert!(matches!(reader.start_write_ordered(Vec::new()), Err(Error::ReadOnly)));
    reader.set_view(View::new(0, 1, 2).ok());
    assert!(matches!(reader.read_shared(Amount::Lines(1)), Err(Error::Invalid(_))));
    assert!(matches!(File::open(cluster.main_file("f"), Mode::Read), Err(Error::NotOnMount)));

    // A collective stays open until its result is taken, however soon it finishes.
    let request = reader.start_read_at_all(vec![0], 0).unwrap();
    wait_until("the read has finished", || request.test());
    assert!(matches!(reader.start_read_ordered(Share::Bytes(1)), Err(Error::CollectiveOpen)));
    assert_eq!(request.wait().unwrap(), b"");
    let reader = reader.in_group(group(0, 2).with_timeout(Default::default()));
    assert!(matches!(reader.read_ordered(Share::Bytes(1)), Err(Error::TimedOut(_))));
}

#[test]
fn requests_run_in_order_and_do_not_wait_for_an_open_round() {
    let cluster = Cluster::of(2).start();
    let file = File::open(cluster[0].path("f"), Mode::ReadWrite).unwrap().in_group(group(1, 2));
    let round = file.start_write_ordered(b"second\n".to_vec()).unwrap();
    let lines: Vec<String> = (0..200).map(|number| format!("{number}\n")).collect();
    let writes: Vec<_> =
        lines.iter().map(|line| file.start_write_shared(line.clone().into()).unwrap()).collect();
    let (sync, read) = (file.start_sync().unwrap(), file.start_read_at(vec![0; 4], 2).unwrap());
    assert_eq!(file.read_shared(Amount::Records(2)).unwrap(), b"0\n1\n");
    assert!(sync.test() && !round.test());
    assert_eq!(read.wait().unwrap(), b"1\n2\n");
    writes.into_iter().chain([sync]).for_each(|request| request.wait().unwrap());
    assert_eq!(fs::read_to_string(cluster.main_file("f")).unwrap(), lines.concat());

    let other = File::open(cluster[1].path("f"), Mode::Write).unwrap().in_group(group(0, 2));
    other.write_ordered(b"first\n").unwrap();
    round.wait().unwrap();
    assert_eq!(cluster[1].read("f"), lines.concat() + "first\nsecond\n");
    assert_eq!(file.position().unwrap(), 4);
}

#[test]
fn a_cancelled_request_has_either_no_effect_or_its_result() {
    let cluster = Cluster::of(2).start();
    let open = |rank: usize| {
        let timeout = std::time::Duration::from_millis(100);
        let file = File::open(cluster[rank].path("f"), Mode::ReadWrite).unwrap();
        file.in_group(group(rank as u32, 2).with_timeout(timeout))
    };
    let (first, second, mut expected) = (open(0), open(1), String::new());
    for round in 0..20 {
        let part = |task| format!("{round} {task}\n");
        let waiting = first.start_write_ordered(part(0).into()).unwrap();
        let cancelled = second.start_write_ordered(part(1).into()).unwrap();
        if round % 2 == 0 {
            first.position().unwrap();
        } else {
            wait_until("the round is over", || waiting.test());
        }
        match (cancelled.cancel(), waiting.wait()) {
            (Ok(()), Ok(())) => expected += &(part(0) + &part(1)),
            (Err(Error::Cancelled | Error::TimedOut(_)), Err(Error::TimedOut(_))) => {}
            outcomes => panic!("{outcomes:?}"),
        }
    }
    assert_eq!(cluster[0].read("f"), expected);

    let requests: Vec<_> =
        (0..50).map(|_| first.start_read_shared(Amount::Lines(1)).unwrap()).collect();
    let mut taken: Vec<_> =
        requests.into_iter().rev().flat_map(|request| request.cancel()).collect();
    taken.reverse();
    taken.push(second.read_shared(Amount::Lines(99)).unwrap());
    assert_eq!(taken.concat(), expected.as_bytes());
}

#[test]
fn a_part_follows_what_its_handle_had_left_unfinished() {
    let cluster = Cluster::of(1).start();
    for name in ["f.csv", "f.gz"] {
        let file = File::open(cluster[0].path(name), Mode::Write).unwrap().in_group(group(0, 1));
        file.write_shared(b"first, ").unwrap();
        file.write_ordered(b"second").unwrap();
        assert_eq!(cluster[0].read(name), "first, second");
    }
}

#[test]
fn a_round_that_outlasts_the_contents_it_was_for_moves_no_pointer() {
    let cluster = Cluster::of(2).start();
    fs::write(cluster[0].path("f"), [b'a'; 1000]).unwrap();
    let open = |rank: usize, task, tasks| {
        File::open(cluster[rank].path("f"), Mode::Read).unwrap().in_group(group(task, tasks))
    };
    let first = open(0, 0, 2);
    let mut waiting = first.start_read_ordered(Share::Bytes(500)).unwrap();
    // A round of one is refused only while the other waits, and may have that refused instead.
    while open(1, 0, 1).read_ordered(Share::Bytes(0)).is_ok() {
        if waiting.test() {
            waiting.wait().unwrap_err();
            waiting = first.start_read_ordered(Share::Bytes(500)).unwrap();
        }
    }
    fs::write(cluster[1].path("f"), "short").unwrap();
    assert!(open(1, 1, 2).read_ordered(Share::Bytes(500)).is_err() && waiting.wait().is_err());
    assert_eq!(first.position().unwrap(), 0);
}

#[test]
fn a_view_applies_to_every_kind_of_read() {
    let cluster = Cluster::of(2).start();
    cluster[0].append("f", "--ab..cd..ef..gh..i");
    let open = |rank: usize| {
        let mut file = File::open(cluster[rank].path("f"), Mode::Read).unwrap();
        file.set_view(View::new(2, 2, 4).ok());
        file.in_group(group(rank as u32, 2))
    };
    let (first, second) = (open(0), open(1));
    assert_eq!(second.start_read_at(vec![0; 99], 1).unwrap().wait().unwrap(), b"bcdefghi");
    assert_eq!(second.start_read_at_all(vec![0; 3], 3).unwrap().wait().unwrap(), b"def");
    assert_eq!(second.read_shared(Amount::Bytes(3)).unwrap(), b"abc");
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(second.read_ordered(Share::Bytes(9)).unwrap(), b"fghi"));
        assert_eq!(first.read_ordered(Share::Bytes(2)).unwrap(), b"de");
    });
    assert_eq!(first.position().unwrap(), 9);
}
