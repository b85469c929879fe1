//! Any segments can be recovered, and a kill straight after the recovery loses nothing more.

#![no_main]

use plaitfs_engine::journal::{Geometry, HeapStorage, Host, Journal, Memory};
use plaitfs_engine::{RankId, Stamp};

const SEGMENT_HEADER: &[u8] = b"PLJS\x01\0\0\0";

fn open(segments: Vec<(u32, Vec<u8>)>) -> Option<Journal> {
    let segments = segments.into_iter().map(|(number, bytes)| (number, Box::new(bytes) as Memory));
    let geometry = Geometry { segment_len: 1024, max_segments: 4 };
    let opener = (RankId(1), Host::default(), Stamp(1));
    Some(Journal::open(Box::new(HeapStorage), geometry, segments.collect(), opener).ok()?.0)
}

fn check(segments: Vec<(u32, Vec<u8>)>) {
    let size: usize = segments.iter().map(|(_, bytes)| bytes.len()).sum();
    let Some(first) = open(segments) else { return };
    let used = first.usage().used_bytes;
    assert!(used <= size as u64);
    let second = open(first.copy_segments()).expect("a recovered journal can be opened again");
    assert_eq!(second.usage().used_bytes, used);
}

/// A fuzzer cannot guess checksums, so the bytes also describe entries that have sound ones: eight
/// bytes of fields, and then the payload.
fn sound_segments(mut bytes: &[u8]) -> Vec<(u32, Vec<u8>)> {
    let mut segments = vec![(0, SEGMENT_HEADER.to_vec()), (1, SEGMENT_HEADER.to_vec())];
    // Small numbers collide often, and the negative ones stand for the largest.
    let wide = |byte: u8| i64::from(byte as i8).to_le_bytes();
    while let Some((fields, rest)) = bytes.split_first_chunk() {
        let [flags, kind, serial, draft, part, position, stamp, len] = *fields;
        let flag = |bit: u8| flags >> bit & 1;
        let payload;
        (payload, bytes) = rest.split_at(rest.len().min(len.into()));
        let checked = [
            &(payload.len() as u32).to_le_bytes()[..],
            &(crc32fast::hash(payload) ^ u32::from(flag(2))).to_le_bytes(),
            &wide(serial),
            &[0; 8],
            &wide(draft)[..4],
            &wide(part),
            &[kind % 5],
        ]
        .concat();
        let seal = [&wide(position)[..], &wide(stamp), &[flags & 3]].concat();
        let segment = &mut segments[usize::from(flag(3))].1;
        segment.extend((crc32fast::hash(&checked) ^ segment.len() as u32).to_le_bytes());
        segment.extend(checked.iter().chain(&seal));
        segment.extend((crc32fast::hash(&seal) ^ u32::from(flag(4))).to_le_bytes());
        segment.extend([0xa5 * flag(5), 0]);
        segment.extend(payload);
        segment.resize(segment.len().next_multiple_of(8), 0);
    }
    segments
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(vec![(0, bytes.to_vec())]);
    check(sound_segments(bytes));
});
