//! Samples of every version 1 format. They must decode to these values for ever, so a failure here
//! means that a change needs a new variant or a new version.

mod sharing;
mod tree;

use std::fmt::Debug;

use bytes::Bytes;

use rustix::io::Errno;

use super::message::*;
use crate::backing::{Backing, Card};
use crate::format::Writer;
use crate::format::envelope::Enveloped;
use crate::format::frame::*;
use crate::format::index::{Author, BatchBuilder, Entry, Origin};
use crate::format::listing::{Head, Item, Phase};
use crate::journal::{Geometry, HeapStorage, Host, Journal, Memory, RecordInfo};
use crate::{BackingId, Epoch, Error, FileId, FileKey, RankId, Stamp, StreamId};

const RANK: RankId = RankId(0xa1);
const FILE: File = File { key: FileKey(12), id: FileId(0xf1) };
const STREAM: StreamId = StreamId { rank: RANK, serial: 0 };
const PIN: Pin = Pin { inode: 12, epoch: Epoch(1), nonce: 99 };
const BLOCK: Block = Block { offset: 100, len: 6, crc: 7, stager: RANK, staged_at: 4096 };
const MOMENT: Moment = Moment { clock: RANK, stamp: Stamp(-5) };
const WRITER: Writer = Writer { pid: 4121, task: Some(7) };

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
    let (journal, damage) = open(vec![(0, Box::new(sample("segment")) as Memory)]);
    assert_eq!(damage, []);
    let info = journal.streams().remove(0);
    assert_eq!(
        (info.id, info.key, info.file, &info.path[..], info.host),
        (STREAM, FILE.key, FILE.id, &b"a.log"[..], host)
    );
    assert_eq!(journal.cut(STREAM, 7, Stamp::MAX, false), Some(19));
    let run = journal.describe(STREAM, 0, 19, 9, 99);
    assert_eq!((run.from, run.records.len()), (7, 3));
    assert_eq!(
        run.records[0],
        RecordInfo { stamp: Stamp(2), len: 4, crc: crc32fast::hash(b"one\n"), writer: WRITER }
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
fn version_1_messages_decode() {
    let (ticket, listed) = (
        Ticket { file: FILE, serial: 4 },
        CutStream { stream: STREAM, mark: 6, voided: Some(MOMENT) },
    );
    let notice = Notice {
        file: FILE,
        epoch: Epoch(3),
        owner: Some(RANK),
        len: 106,
        shared: true,
        streams: vec![listed],
    };
    let terms = Terms { limit: Some((64, 1000)), seal_held: true, hurry: false };
    let plan = BlockPlan {
        offset: 100,
        sources: vec![Slice { holder: RANK, stream: STREAM, from: 1, len: 6 }],
        runs: vec![(0, 6)],
    };
    let asks = [
        Ask::Join(STREAM),
        Ask::Merge { urgent: true },
        Ask::Watch,
        Ask::Settle(Epoch(4)),
        Ask::Yield,
    ];
    let asks =
        asks.into_iter().chain([Purpose::Sync, Purpose::Read, Purpose::Edit].map(Ask::Barrier));
    let requests = asks.map(|ask| Request::Ask(FILE, ask)).chain([
        Request::Ping,
        Request::Cut(Cut {
            file: FILE,
            until: Stamp(9),
            streams: vec![listed],
            terms,
            fence: Some(Epoch(2)),
        }),
        Request::Notice(notice.clone()),
        Request::Gone { file: FILE, discard: true },
        Request::Stage { file: FILE, epoch: Epoch(3), blocks: vec![plan] },
        Request::Write(ticket, PIN),
        Request::Discard(ticket),
        Request::Fetch { stream: STREAM, from: 1, len: 6 },
    ]);
    let records = vec![RecordInfo { stamp: Stamp(2), len: 4, crc: 5, writer: WRITER }];
    let described = |standing| Described {
        stream: STREAM,
        host: "node1".into(),
        standing,
        from: 6,
        records: records.clone(),
        more: Some(Stamp(3)),
    };
    let replies = [Answer::Done(notice), Answer::NotOwner(Some(RANK)), Answer::Gone]
        .map(Reply::Answer)
        .into_iter()
        .chain([
            Reply::Done,
            Reply::Cut {
                origins: [Standing::Open, Standing::Idle, Standing::Closed].map(described).into(),
                quiet: true,
            },
            Reply::Staged { ticket, blocks: vec![BLOCK] },
            Reply::Unfetched(RANK),
            Reply::Bytes(Bytes::from_static(b"bytes")),
        ]);
    let replies = replies
        .map(Ok)
        .chain([Err(Error::new(Errno::NOSPC, "full"))])
        .map(|reply| Body::Reply { stamp: Stamp(1), reply });
    let bodies = requests.map(Body::Request).chain(replies).chain([
        Body::Poll,
        Body::Working,
        Body::Unknown,
    ]);
    assert_messages("messages", bodies);
}

fn assert_messages(name: &str, bodies: impl Iterator<Item = Body>) {
    let expected: Vec<Message> =
        bodies.map(|body| Message(Versioned::V1 { call: 5, body })).collect();
    let decoded: Vec<Message> = postcard::from_bytes(&sample(name)).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{expected:?}"));
}
