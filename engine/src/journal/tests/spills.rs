//! Stubs, with the backing played by a map.

use std::collections::BTreeMap;

use super::*;
use crate::format::layout::Name;

#[derive(Default)]
struct Backing(BTreeMap<Name, Vec<u8>>);

impl Backing {
    /// Makes one transfer, and calls `meanwhile` while it is under way.
    fn spill(&mut self, journal: &Journal, meanwhile: impl FnOnce()) {
        let transfer = journal.next_transfer(600, || self.0.len() as u64).expect("one is due");
        let stored = self.0.entry(transfer.spill.name()).or_default();
        stored.truncate(transfer.spill.len as usize);
        stored.extend(transfer.bytes);
        let mut spill = transfer.spill;
        (spill.len, spill.crc) = (stored.len() as u64, crc32fast::hash(stored));
        meanwhile();
        journal.end_transfer(transfer.origin, transfer.spill, Ok(spill)).unwrap();
    }

    fn write(&mut self, file: &Fixture, source: Source, text: &str) {
        while file.try_write(source, text) == Err(Refusal::Full) {
            self.spill(&file.journal, || ());
        }
    }

    fn merge(&mut self, journal: &Journal) -> Vec<String> {
        let id = journal.streams()[0].id;
        let end = journal.cut(id, 0, Stamp::MAX, false).unwrap();
        let (mut at, mut records) = (0, Vec::new());
        for record in journal.list(id, 0..end).1 {
            let start = journal.spills(id, at, at + 1).pop();
            let mut bytes =
                start.map_or(Vec::new(), |(_, it)| self.0[&it.name()][..it.len as usize].into());
            let rest = record.len as usize - bytes.len();
            bytes.extend(journal.read(id, at + bytes.len() as u64, rest).unwrap());
            assert_eq!(crc32fast::hash(&bytes), record.crc);
            records.push(String::from_utf8(bytes).unwrap());
            at += record.len;
        }
        journal.advance(id, end, end, None);
        journal.take_spent_spills().iter().for_each(|name| drop(self.0.remove(name)));
        records
    }
}

/// Two records of some 10,000 bytes, still open, in a journal of 4,096.
fn outgrown() -> (Fixture, Backing, [String; 2]) {
    let (file, mut backing) = (Fixture::new(SMALL, Records::Close), Backing::default());
    let mut written = [String::new(), String::new()];
    for number in 0..200 {
        let text = format!("{number:100}");
        backing.write(&file, [FIRST, SECOND][number % 2], &text);
        written[number % 2] += &text;
    }
    while file.try_write(FIRST, "fill") == Ok(()) {
        written[0] += "fill";
    }
    (file, backing, written)
}

#[test]
fn records_outgrow_the_journal_and_leave_no_spill() {
    let (file, mut backing, written) = outgrown();
    file.flush(FIRST).and(file.flush(SECOND)).unwrap();
    assert_eq!(backing.merge(&file.journal), written);
    assert_eq!((backing.0.len(), file.journal.usage().used_bytes), (0, 0));
}

#[test]
fn they_are_recovered_whether_held_or_sealed() {
    let (file, mut backing, written) = outgrown();
    file.flush(FIRST).unwrap();
    let (journal, damage) = open(SMALL, file.journal.copy_segments(), "boot").unwrap();
    assert_eq!((backing.merge(&journal), damage), (written.into(), Vec::new()));
}

#[test]
fn a_kill_between_a_stub_and_the_spending_of_its_parts_doubles_nothing() {
    let (file, mut backing, written) = outgrown();
    let before = file.journal.copy_segments();
    backing.spill(&file.journal, || ());
    let mut segments = file.journal.copy_segments();
    for ((_, now), (_, was)) in segments.iter_mut().zip(before) {
        // Where an entry differs only in having been spent, that is undone.
        for (now, was) in now.chunks_mut(8).zip(was.chunks(8)) {
            if now[..6] == was[..6] && (now[6], was[6]) == (0xa5, 0) {
                now[6] = 0;
            }
        }
    }
    assert_ne!(segments, file.journal.copy_segments());
    assert_eq!(backing.merge(&open(SMALL, segments, "boot").unwrap().0), written);
}

#[test]
fn a_record_may_be_closed_during_a_transfer() {
    let (file, mut backing, written) = outgrown();
    backing.spill(&file.journal, || file.flush(FIRST).and(file.flush(SECOND)).unwrap());
    assert_eq!((backing.merge(&file.journal), backing.0.len()), (written.into(), 0));
}

#[test]
fn a_writer_gets_the_error_of_a_spill_that_keeps_failing() {
    let file = Fixture::new(SMALL, Records::Close);
    file.journal.set_spill_error(Some(Errno::DQUOT.into()));
    assert_eq!(
        errno((0..99).try_for_each(|_| file.try_write(FIRST, &"x".repeat(99)))),
        Errno::DQUOT
    );
}

#[test]
fn the_stored_sample_of_a_stub_is_recovered() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/spills-v1/segment");
    let segment = std::fs::read(path).unwrap();
    assert_eq!(segment[6], 3, "release 1 knows only the first feature bit, and refuses the rest");
    let (journal, _) = open(SMALL, vec![(0, segment)], "boot").unwrap();
    let spills = BTreeMap::from([(Name::spill(RankId(1), 0), vec![b'x'; 600])]);
    assert_eq!(Backing(spills).merge(&journal), ["x".repeat(600) + "rest"]);
}
