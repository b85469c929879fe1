//! Samples of every version 1 format. They must decode to these values for ever, so a failure here
//! means that a change needs a new variant or a new version.

use std::fmt::Debug;

use rustix::io::Errno;

use crate::backing::{Backing, Card};
use crate::format::Writer;
use crate::format::envelope::Enveloped;
use crate::format::frame::*;
use crate::format::index::{Author, BatchBuilder, Entry, Origin};
use crate::format::label::Label;
use crate::format::listing::{Head, Item, Phase};
use crate::journal::{Geometry, HeapStorage, Host, Journal, Memory, RecordInfo};
use crate::wire::Message;
use crate::{BackingId, Epoch, File, FileId, FileKey, RankId, Stamp, StreamId};

const RANK: RankId = RankId(0xa1);
const FILE: File = File { key: FileKey(12), id: FileId(0xf1) };
const STREAM: StreamId = StreamId { rank: RANK, serial: 0 };
const PIN: Pin = Pin { inode: 12, epoch: Epoch(1), nonce: 99 };
const BLOCK: Block = Block { offset: 100, len: 6, crc: 7, stager: RANK, staged_at: 4096 };
const MOMENT: Moment = Moment { clock: RANK, stamp: Stamp(-5) };
const WRITER: Writer = Writer { pid: 4121, task: Some(7), job: None };

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/v1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn state(birth: Birth) -> State {
    State {
        id: FILE.id,
        epoch: Epoch(3),
        inode: 12,
        birth,
        path: b"dir/caf\xe9.log".to_vec(),
        pin: Some(PIN),
        len: 106,
        index_len: 300,
        indexed: true,
        members: vec![Member {
            mark: 6,
            missed: true,
            voided: Some(MOMENT),
            ..Member::new(STREAM)
        }],
        unconfirmed: vec![Unconfirmed { rank: RankId(0xa2), epoch: Epoch(2) }],
        edits: vec![EditId(8)],
    }
}

fn assert_envelopes<T: Enveloped + PartialEq + Debug>(name: &str, expected: &[T]) {
    let bytes = sample(name);
    let mut rest = &bytes[..];
    for value in expected {
        assert_eq!(T::decode(rest).as_ref(), Ok(value));
        rest = &rest[T::encoded_len(rest).unwrap()..];
    }
    assert!(rest.is_empty());
}

#[test]
fn version_1_frames_decode() {
    let works = [
        Work::None,
        Work::Append(vec![BLOCK]),
        Work::Overwrite(BLOCK),
        Work::Truncate,
        Work::Move { old: PIN },
    ];
    let births = [Birth::Unknown, Birth::Time(9), Birth::Handle(10)].into_iter().cycle();
    let frame = |(work, birth)| Frame {
        state: state(birth),
        parent: RankId(0xa2),
        work,
        index: Some(BLOCK),
        writers: vec![RANK],
    };
    assert_envelopes("frames", &works.into_iter().zip(births).map(frame).collect::<Vec<_>>());
}

#[test]
fn a_version_1_index_decodes() {
    let mut batch = BatchBuilder::new(Epoch(3), 100);
    batch.push(0, 1_000_000, 2, 0xdead_beef);
    batch.push(0, 1_000_300, 4, 1);
    let batch = batch.finish(
        vec![Origin { rank: RANK, host: "node1".into() }],
        vec![Author { origin: 0, writer: WRITER, late: true }],
    );
    let edits = [Entry::Truncate { len: 103 }, Entry::Overwrite { offset: 1, len: 2 }];
    assert_envelopes(
        "index",
        &[[Entry::Snapshot(state(Birth::Unknown)), Entry::Batch(batch)], edits].concat(),
    );
}

#[test]
fn a_batch_with_jobs_has_a_feature_bit() {
    let mut batch = BatchBuilder::new(Epoch(3), 100);
    batch.push(0, 9, 2, 5);
    batch.push(1, 9, 4, 6);
    let author = |task| Author {
        origin: 0,
        writer: Writer { task, job: Some(4711), ..WRITER },
        late: false,
    };
    let origins = vec![Origin { rank: RANK, host: "node1".into() }];
    let entry = Entry::Batch(batch.finish(origins, [Some(7), None].map(author).into()));
    assert_eq!(entry.encode(), sample("index-jobs"));
    assert_envelopes("index-jobs", &[entry]);
}

#[test]
fn a_frame_of_a_later_version_is_refused_and_not_taken_for_damage() {
    let mut bytes = sample("frames");
    bytes[4] = 2;
    let crc = crc32fast::hash(&bytes[..16]);
    bytes[16..20].copy_from_slice(&crc.to_le_bytes());
    assert_eq!(Frame::decode(&bytes).unwrap_err().errno(), Errno::PROTO);
}

#[test]
fn version_1_names_parse() {
    let head =
        |phase| Item::Head(Head { id: FILE.id, epoch: Epoch(3), rank: RANK, at: 4096, phase });
    let heads = [Phase::Writing { written: 100 }, Phase::Done, Phase::Resting].map(head);
    let others = [
        Item::Pin(PIN),
        Item::Swap(PIN),
        Item::Old { inode: 12, link: 1 },
        Item::Alias { key: FILE.key, id: FILE.id },
    ];
    let expected = [&heads[..], &others].concat();
    let names = String::from_utf8(sample("names")).unwrap();
    assert_eq!(names.lines().map(|name| Item::parse(name).unwrap()).collect::<Vec<_>>(), expected);
    assert!(names.lines().eq(expected.iter().map(Item::to_string)));
}

#[test]
fn a_version_1_journal_is_recovered() {
    assert_recovered("segment", WRITER);
    assert_recovered("segment-jobs", Writer { job: Some(4711), ..WRITER });
}

fn assert_recovered(name: &str, writer: Writer) {
    let host = Host { name: "node1".into(), boot: "boot".into(), wall_offset: 0 };
    let geometry = Geometry { segment_len: 1024, max_segments: 4 };
    let open = |segments| {
        Journal::open(
            Box::new(HeapStorage),
            geometry,
            segments,
            (RankId(0xa2), host.clone(), Stamp(50)),
        )
        .unwrap()
    };
    let (journal, damage) = open(vec![(0, Box::new(sample(name)) as Memory)]);
    assert_eq!(damage, []);
    let info = journal.streams().remove(0);
    assert_eq!(
        (info.id, info.key, info.file, &info.path[..], info.host),
        (STREAM, FILE.key, FILE.id, &b"a.log"[..], host)
    );
    assert_eq!(journal.cut(STREAM, 7, Stamp::MAX, false), Some(19));
    let (from, records) = journal.list(STREAM, 0..19);
    assert_eq!((from, records.len()), (7, 3));
    assert_eq!(
        records[0],
        RecordInfo { stamp: Stamp(2), len: 4, crc: crc32fast::hash(b"one\n"), writer }
    );
    assert_eq!(journal.read(STREAM, 7, 12).unwrap(), b"one\ntwo\nheld");
}

#[test]
fn a_version_1_backing_and_its_card_open() {
    let dir = tempfile::tempdir().unwrap();
    let state = Backing::create(dir.path()).unwrap().path().join(".plait");
    std::fs::write(state.join("backing.json"), sample("backing.json")).unwrap();
    std::fs::write(state.join(format!("peers/{RANK}")), sample("card.json")).unwrap();
    let backing = Backing::open(dir.path()).unwrap();
    let card: Card<serde_json::Value> = backing.read_card(RANK).unwrap();
    assert_eq!(
        (backing.id(), card.host.as_str(), card.pid, card.number),
        (BackingId(0xb1), "node1", 4121, Some(3))
    );
}

#[test]
fn a_version_1_frame_of_ranges_decodes() {
    let work =
        Work::AppendRanges { blocks: vec![BLOCK], entries: vec![Block { offset: 300, ..BLOCK }] };
    let (state, parent) = (state(Birth::Unknown), RankId(0xa2));
    assert_envelopes(
        "frame-ranges",
        &[Frame { state, parent, work, index: None, writers: vec![RANK] }],
    );
}

#[test]
fn a_frame_of_unstaged_bytes_decodes_and_has_the_bit_that_release_1_refuses() {
    let work = Work::AppendOnce {
        blocks: vec![Block { staged_at: Block::NOWHERE, ..BLOCK }],
        entries: vec![Block { offset: 300, ..BLOCK }],
        unstaged: vec![Unstaged {
            offset: 100,
            holder: RANK,
            stream: STREAM,
            position: 0,
            keeper: RankId(0xa2),
        }],
        before: vec![Member::new(STREAM)],
    };
    let (state, parent) = (state(Birth::Unknown), RankId(0xa2));
    let frame = Frame { state, parent, work, index: None, writers: vec![RANK] };
    let mut bytes = sample("../write-once-v1/frame");
    assert_eq!((Frame::decode(&bytes).as_ref(), &frame.encode()), (Ok(&frame), &bytes));
    assert_eq!(bytes[6..8], [1, 0]);
    bytes[6] = 3;
    let crc = crc32fast::hash(&bytes[..16]);
    bytes[16..20].copy_from_slice(&crc.to_le_bytes());
    assert_eq!(Frame::decode(&bytes).unwrap_err().errno(), Errno::PROTO);
}

#[test]
fn a_version_1_message_is_not_taken_for_one_of_this_version() {
    // The sample is a list, which starts with its length.
    assert!(postcard::from_bytes::<Message>(&sample("messages")[1..]).is_err());
}

#[test]
fn a_version_1_label_decodes() {
    let label = Label { path: b"dir/queue".to_vec(), len: 6, modified: 1_700_000_000, crc: 7 };
    assert_eq!(Label::decode(&sample("label")), Ok(label));
}
