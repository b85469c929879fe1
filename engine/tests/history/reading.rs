use std::fs;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::listing::Phase;
use plaitfs_engine::history::{History, Query, fuzz_index};

use crate::sample::{By, Sample, TASKS, writers};

fn random_step(sample: &mut Sample, random: &mut fastrand::Rng) {
    let len = sample.len();
    match random.u8(..12) {
        0 => sample.truncate(random.u64(..=len)),
        1 | 2 => sample.overwrite(random.u64(..len + 5), random.u64(1..40)),
        3 => sample.append_from_outside(b"outside"),
        4 => sample.snapshot(),
        5 => sample.time -= random.i64(1..20),
        _ => {
            let count = random.u8(1..6);
            sample.append(
                (0..count).map(|_| (random.u32(..TASKS), vec![random.u8(..); random.usize(1..20)])),
            )
        }
    }
}

fn in_times(sample: &Sample, times: &Range<i64>) -> Vec<By> {
    let wanted = |by: &By| matches!(by, By::Task(_, time) if times.contains(time));
    sample.model.iter().copied().filter(wanted).collect()
}

fn during(times: &Range<i64>) -> Query {
    Query { times: Some(times.clone()), ..Query::ALL }
}

#[test]
fn every_byte_has_its_writer_after_any_appends_and_edits() {
    for seed in 0..60 {
        let (mut sample, mut random) = (Sample::new(), fastrand::Rng::with_seed(seed));
        let mut history = sample.history();
        for _ in 0..30 {
            random_step(&mut sample, &mut random);
            history = history.reopen(sample.backing(), &sample.path).unwrap();
            assert_eq!(writers(&history, &Query::ALL), sample.model, "seed {seed}");

            let (middle, start) = (random.u64(..=sample.len()), random.i64(980..1050));
            let half = |offsets| writers(&history, &Query { offsets, times: None });
            assert_eq!(
                [half(0..middle), half(middle..u64::MAX)].concat(),
                sample.model,
                "seed {seed}"
            );
            let times = start..start + 9;
            assert_eq!(
                writers(&history, &during(&times)),
                in_times(&sample, &times),
                "seed {seed}"
            );
        }
        let verdict = sample.history().verify(&drop).unwrap();
        assert!(verdict.is_sound(), "seed {seed}: {verdict:?}");
    }
}

#[test]
fn damage_to_any_byte_of_an_entry_loses_only_that_entry() {
    let mut sample = Sample::new();
    sample.append([(0, "before\n")]);
    let start = sample.index_len();
    sample.append([(1, "lost\n")]);
    let end = sample.index_len();
    sample.append([(2, "after\n")]);
    sample.model[7..12].fill(By::Unknown);
    for (at, byte) in (start..end).zip(&fs::read(sample.index_path()).unwrap()[start as usize..]) {
        sample.index.write_all_at(&[!byte], at).unwrap();
        let history = sample.history();
        assert_eq!(writers(&history, &Query::ALL), sample.model, "byte {at}");
        assert_eq!(history.index_damage(), Some(start));
        sample.index.write_all_at(&[*byte], at).unwrap();
    }
}

#[test]
fn entries_are_found_after_a_gap_of_any_length() {
    for gap in [1, 19, 4090, 4093, 4095, 4097, 300_000] {
        let mut sample = Sample::new();
        sample.index.write_all(&vec![0; gap]).unwrap();
        sample.append([(0, "found\n")]);
        assert_eq!(writers(&sample.history(), &Query::ALL), sample.model, "a gap of {gap}");
    }
}

#[test]
fn damage_before_a_truncation_to_nothing_does_not_matter() {
    let mut sample = Sample::new();
    sample.append([(0, "old\n")]);
    sample.index.write_all(&[0; 50]).unwrap();
    sample.truncate(0);
    sample.append([(1, "new\n")]);
    assert!(sample.history().verify(&drop).unwrap().is_sound());
}

#[test]
fn a_lost_truncation_is_inferred_from_the_next_batch() {
    let mut sample = Sample::new();
    sample.append([(0, "kept\n"), (1, "cut off\n")]);
    let at = sample.index_len();
    sample.truncate(5);
    sample.index.write_all_at(b"????", at).unwrap();
    sample.append([(2, "new\n")]);
    assert_eq!(writers(&sample.history(), &Query::ALL), sample.model);
}

#[test]
fn an_epoch_under_way_is_neither_shown_nor_damage() {
    let mut sample = Sample::new();
    sample.append([(0, "merged\n")]);
    let (shown, start) = (sample.model.clone(), sample.index_len());
    sample.append([(1, "being merged\n")]);
    sample.set_phase(Phase::Writing { written: 7 });
    sample.main.write_all_at(&[0; 4], 7).unwrap();
    for len in (start..=sample.index_len()).rev() {
        sample.index.set_len(len).unwrap();
        let history = sample.history();
        assert_eq!(writers(&history, &Query::ALL), shown);
        assert!(history.verify(&drop).unwrap().is_sound());
    }
}

#[test]
fn half_an_entry_is_damage_once_the_epoch_is_done() {
    let mut sample = Sample::new();
    let start = sample.index_len();
    sample.append([(0, "abc")]);
    sample.index.set_len(sample.index_len() - 1).unwrap();
    let history = sample.history();
    assert_eq!(history.index_damage(), Some(start));
    assert_eq!(writers(&history, &Query::ALL), [By::Unknown; 3]);
}

#[test]
fn the_index_of_an_earlier_file_with_the_same_inode_is_not_used() {
    let mut sample = Sample::new();
    sample.append([(0, "abc")]);
    sample.state.birth = match sample.state.birth {
        Birth::Time(time) => Birth::Time(time - 1),
        Birth::Handle(crc) => Birth::Handle(!crc),
        Birth::Unknown => panic!("the temporary directory tells no births"),
    };
    sample.snapshot();
    let history = sample.history();
    assert!(!history.has_index());
    assert_eq!(writers(&history, &Query::ALL), [By::Other; 3]);
}

#[test]
fn an_entry_from_a_newer_release_is_refused() {
    let mut sample = Sample::new();
    let fields = *b"PLIX\x02\0\0\0\0\0\0\0\0\0\0\0";
    let crc = crc32fast::hash(&fields).to_le_bytes();
    sample.index.write_all(&[&fields[..], &crc].concat()).unwrap();
    let error = History::open(sample.backing(), &sample.path, None).err().unwrap();
    assert!(error.to_string().contains("newer plaitfs"), "{error}");
}

#[test]
fn a_follower_learns_of_a_truncation_though_the_file_has_grown_again() {
    let mut sample = Sample::new();
    sample.append([(0, "one\n"), (0, "two\n")]);
    let first = sample.history();
    sample.append([(0, "three\n")]);
    let second = first.reopen(sample.backing(), &sample.path).unwrap();
    assert_eq!(second.kept_from(&first), 8);
    sample.truncate(4);
    sample.append([(1, "longer than all before\n")]);
    assert_eq!(second.reopen(sample.backing(), &sample.path).unwrap().kept_from(&second), 4);
}

#[test]
fn long_records_are_read_in_pieces_of_whole_characters() {
    let (mut sample, text) = (Sample::new(), "a€𝄞".repeat(70_000));
    sample.append([(0, &text)]);
    let mut pieces = Vec::new();
    let read = sample.history().contents().read(0..sample.len(), |piece| {
        pieces.push(String::from_utf8(piece.into()).unwrap());
        Ok(())
    });
    assert!(read.is_ok() && pieces.len() > 1 && pieces.concat() == text);
}

#[test]
fn answers_are_the_same_whatever_state_the_catalog_is_in() {
    let mut sample = Sample::new();
    (0..20_000).for_each(|number| sample.append([(number % TASKS, "x")]));
    let backup = sample.index_len();
    let (catalog, times) = (sample.dir.path().join("cache"), 15_000..15_050);
    let check = |sample: &Sample, catalog: &std::path::Path| {
        let history = History::open(sample.backing(), &sample.path, Some(catalog)).unwrap();
        assert_eq!(writers(&history, &during(&times)), in_times(sample, &times));
        history
    };
    check(&sample, &catalog);

    // Only a query that trusts the catalog overlooks damage elsewhere.
    sample.index.write_all_at(b"?", 0).unwrap();
    assert_eq!(check(&sample, &catalog).index_damage(), None);
    sample.index.write_all_at(b"P", 0).unwrap();

    sample.time = times.start;
    sample.append([(0, "a late record")]);
    sample.overwrite(14_010, 3);
    check(&sample, &catalog);
    check(&sample, &sample.path.join("not a directory"));
    let locked = sample.dir.path().join("locked");
    let _holder = sled::open(&locked).unwrap();
    check(&sample, &locked);
    fs::read_dir(&catalog).unwrap().for_each(|file| _ = fs::write(file.unwrap().path(), "junk"));
    check(&sample, &catalog);

    sample.index.set_len(backup / 2).unwrap();
    sample.index.set_len(2 * backup).unwrap();
    sample.model.clear();
    assert!(check(&sample, &catalog).index_damage().is_some());
}

#[test]
fn mangled_indexes_still_cover_the_file_exactly_once() {
    let (mut sample, mut random) = (Sample::new(), fastrand::Rng::with_seed(1));
    let (mut bodies, mut start) = (Vec::new(), sample.index_len() as usize);
    for _ in 0..20 {
        random_step(&mut sample, &mut random);
        let index = fs::read(sample.index_path()).unwrap();
        bodies.extend_from_slice(index.get(start + 20..).unwrap_or_default());
        start = index.len();
    }
    for sound in [bodies, fs::read(sample.index_path()).unwrap()] {
        for _ in 0..3000 {
            let mut bytes = sound.clone();
            (0..3).for_each(|_| bytes[random.usize(..sound.len())] = random.u8(..));
            fuzz_index(&bytes);
        }
    }
}
