//! The rows of the table in `recover.rs`, in order.

use super::*;
use crate::journal::entry::{HEADER_LEN, SEGMENT_HEADER};

/// Where a header keeps its part's place in the stream.
const SEAL: std::ops::Range<usize> = 41..62;

#[derive(Debug, Default, PartialEq)]
struct Recovered {
    merged: Vec<String>,
    /// What goes to `lost+found`.
    lost: String,
    damaged: usize,
}

fn recover_after(boot: &str, segments: Segments) -> Recovered {
    let (journal, damage) = open(SMALL, segments, boot).unwrap();
    let mut recovered = Recovered { damaged: damage.len(), ..Recovered::default() };
    for StreamInfo { id, file, .. } in journal.streams() {
        if file != FileId::default() {
            recovered.merged.extend(merge(&journal, id));
        }
        for span in journal.spans(id, 0, u64::MAX) {
            let bytes = journal.read(id, span.start, span.count()).unwrap();
            recovered.lost += str::from_utf8(&bytes).unwrap();
        }
        journal.release(id, u64::MAX);
    }
    let (again, _) = open(SMALL, journal.copy_segments(), boot).unwrap();
    assert_eq!(again.streams(), [], "something would be recovered twice");
    recovered
}

fn recover(segments: Segments) -> Recovered {
    recover_after("boot", segments)
}

fn expect(merged: &[&str], lost: &str, damaged: usize) -> Recovered {
    Recovered {
        merged: merged.iter().map(ToString::to_string).collect(),
        lost: lost.into(),
        damaged,
    }
}

fn written(records: Records, texts: &[&str]) -> Segments {
    let file = Fixture::new(SMALL, records);
    texts.iter().for_each(|text| file.write(FIRST, text));
    file.journal.copy_segments()
}

/// The rest of a segment, from the header of the entry whose payload starts with `text`.
pub fn entry<'a>(segments: &'a mut Segments, text: &str) -> &'a mut [u8] {
    let found = segments.iter_mut().find_map(|(_, bytes)| {
        let at = memchr::memmem::find(bytes, text.as_bytes())?;
        Some(&mut bytes[at - HEADER_LEN..])
    });
    found.unwrap()
}

#[test]
fn a_torn_tail_is_dropped_without_a_report() {
    for stored in 0..SEAL.start {
        let mut segments = written(Records::Writes, &["one", "two"]);
        entry(&mut segments, "two")[stored..HEADER_LEN].fill(0);
        assert_eq!(recover(segments), expect(&["one"], "", 0));
    }
}

#[test]
fn a_bad_header_before_a_live_part_is_reported_and_the_rest_saved() {
    let mut segments = written(Records::Writes, &["one", "two", "three"]);
    entry(&mut segments, "two")[5] ^= 1;
    assert_eq!(recover(segments), expect(&["one", "three"], "", 1));
}

#[test]
fn a_bad_payload_is_reported_and_the_rest_saved() {
    let mut segments = written(Records::Writes, &["one", "two", "three"]);
    entry(&mut segments, "two")[HEADER_LEN] ^= 1;
    assert_eq!(recover(segments), expect(&["one", "three"], "", 1));
}

#[test]
fn merged_records_do_not_come_back() {
    let file = Fixture::new(SMALL, Records::Writes);
    file.write(FIRST, "merged");
    file.merge();
    file.write(FIRST, "pending");
    assert_eq!(recover(file.journal.copy_segments()), expect(&["pending"], "", 0));
}

#[test]
fn parts_that_an_interrupted_gathering_doubled_come_back_once() {
    let mut segments = written(Records::Lines, &["sealed\n", "held"]);
    segments.push((1, segments[0].1.clone()));
    assert_eq!(recover(segments), expect(&["sealed\n", "held"], "", 0));
}

#[test]
fn a_record_whose_sealing_was_interrupted_comes_back_whole() {
    let mut segments = written(Records::Lines, &["first\n", "one ", "two ", "three\n"]);
    for text in ["two ", "three"] {
        entry(&mut segments, text)[SEAL].fill(0);
    }
    assert_eq!(recover(segments), expect(&["first\n", "one two three\n"], "", 0));
}

#[test]
fn held_parts_come_back_as_one_record_for_each_writer() {
    let file = Fixture::new(SMALL, Records::Close);
    for (source, text) in [(FIRST, "a"), (SECOND, "1"), (FIRST, "b"), (SECOND, "2")] {
        file.write(source, text);
    }
    assert_eq!(recover(file.journal.copy_segments()), expect(&["ab", "12"], "", 0));
}

#[test]
fn held_parts_take_their_place_after_the_mark() {
    let file = Fixture::new(SMALL, Records::Lines);
    file.write(FIRST, "merged\nheld");
    file.merge();
    let (journal, _) = open(SMALL, file.journal.copy_segments(), "boot").unwrap();
    assert_eq!(journal.cut(file.stream, 7, Stamp::MAX, false), Some(11));
    assert_eq!(journal.read(file.stream, 7, 4).unwrap(), b"held");
}

#[test]
fn pieces_of_a_call_that_never_returned_go_to_lost_and_found() {
    let (file, call) = (Fixture::new(SMALL, Records::Lines), TestCall::default());
    file.write(FIRST, "held");
    file.piece(FIRST, "frag", false, call.likely()).unwrap();
    file.piece(FIRST, "ment", true, call.likely()).unwrap();
    assert_eq!(recover(file.journal.copy_segments()), expect(&["held"], "fragment", 0));
}

#[test]
fn held_parts_from_before_a_reboot_go_to_lost_and_found() {
    let segments = written(Records::Lines, &["sealed\nheld"]);
    assert_eq!(recover_after("another boot", segments), expect(&["sealed\n"], "held", 0));
}

#[test]
fn a_record_that_lacks_a_part_goes_to_lost_and_found() {
    let parts = ["one ", "two ", "three\n"];
    for damaged in parts {
        for after in [&["next\n"][..], &[]] {
            let mut segments = written(Records::Lines, &[&parts, after].concat());
            entry(&mut segments, damaged)[HEADER_LEN] ^= 1;
            assert_eq!(recover(segments), expect(after, &parts.concat().replace(damaged, ""), 1));
        }
    }
}

#[test]
fn a_held_record_that_lacks_a_part_goes_to_lost_and_found() {
    let parts = ["one ", "two ", "three"];
    for (damaged, at) in
        [("one ", HEADER_LEN), ("two ", HEADER_LEN), ("three", HEADER_LEN), ("two ", 0)]
    {
        let mut segments = written(Records::Close, &parts);
        entry(&mut segments, damaged)[at] ^= 1;
        assert_eq!(recover(segments), expect(&[], &parts.concat().replace(damaged, ""), 1));
    }
}

#[test]
fn a_refused_write_leaves_no_gap_in_a_held_record() {
    let file = Fixture::new(SMALL, Records::Lines);
    file.write(FIRST, "one ");
    file.write(SECOND, &format!("{:1200}\n", ""));
    assert_eq!(file.try_write(FIRST, &"x".repeat(1800)), Err(Refusal::Full));
    file.merge();
    file.write(FIRST, "two");
    assert_eq!(recover(file.journal.copy_segments()), expect(&["one two"], "", 0));
}

#[test]
fn parts_of_an_unknown_stream_go_to_lost_and_found() {
    let mut segments = written(Records::Writes, &["one ", "two"]);
    segments[0].1[SEGMENT_HEADER.len()] ^= 1;
    assert_eq!(recover(segments), expect(&[], "one two", 1));
}

#[test]
fn a_segment_of_a_newer_version_is_refused() {
    let mut segments = written(Records::Writes, &["one"]);
    segments[0].1[4] += 1;
    assert_eq!(open(SMALL, segments, "boot").err().unwrap().errno(), Errno::PROTO);
}

#[test]
fn a_kill_after_any_write_keeps_just_what_was_unmerged() {
    for seed in 0..20 {
        let (file, mut rng) =
            (Fixture::new(SMALL, Records::Writes), fastrand::Rng::with_seed(seed));
        let mut pending = Vec::new();
        for number in 0..60 {
            let text = format!("{number}{}", "x".repeat(rng.usize(..700) >> rng.u32(..4)));
            match file.try_write(FIRST, &text) {
                Ok(()) => pending.push(text),
                Err(refusal) => {
                    assert_eq!(
                        (refusal, file.merge()),
                        (Refusal::Full, std::mem::take(&mut pending))
                    );
                }
            }
            let expected = Recovered { merged: pending.clone(), ..Recovered::default() };
            assert_eq!(recover(file.journal.copy_segments()), expected, "seed {seed}");
        }
    }
}
