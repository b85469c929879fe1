//! A journal that fills up, and one that has to gather what lingers.

use super::*;

/// Writes until the journal refuses, and gives what it took and the refusal.
fn fill(file: &Fixture) -> (Vec<String>, Refusal) {
    let mut taken = Vec::new();
    loop {
        let text = format!("{:99}\n", taken.len());
        match file.try_write(FIRST, &text) {
            Ok(()) => taken.push(text),
            Err(refusal) => return (taken, refusal),
        }
    }
}

#[test]
fn a_full_journal_wakes_the_protocol_and_takes_more_after_a_merge() {
    let (file, woken) = (Fixture::new(SMALL, Records::Writes), TestCall::default());
    let waker = woken.clone();
    file.journal.set_waker(move || waker.finish());
    for _ in 0..5 {
        let (taken, refusal) = fill(&file);
        assert_eq!(refusal, Refusal::Full);
        assert!(taken.len() >= 10 && woken.0.swap(false, Ordering::Relaxed));
        assert_eq!(file.merge(), taken);
    }
    assert!(file.journal.copy_segments().len() <= SMALL.max_segments);
}

#[test]
fn a_full_journal_that_cannot_be_merged_gives_the_merges_error() {
    let file = Fixture::new(SMALL, Records::Writes);
    file.journal.set_error(file.stream, Some(Errno::DQUOT.into()));
    let (taken, refusal) = fill(&file);
    assert_eq!(errno(Err(refusal)), Errno::DQUOT);
    assert_eq!(file.merge(), taken);
}

#[test]
fn a_journal_full_of_unfinished_records_refuses_rather_than_waits() {
    let file = Fixture::new(SMALL, Records::Lines);
    let write = |handle| file.try_write(Source { handle, process: 0 }, &"x".repeat(400));
    assert_eq!(errno((0..20).try_for_each(write)), Errno::FBIG);
}

#[test]
fn a_journal_whose_disk_is_full_gives_the_disks_error() {
    struct FullDisk;
    impl Storage for FullDisk {
        fn create(&mut self, _: u32, _: usize) -> Result<Memory, Error> {
            Err(Errno::NOSPC.into())
        }

        fn remove(&mut self, _: u32) {}
    }
    let rank = (RankId(1), Host::default(), NOW);
    let (journal, _) = Journal::open(Box::new(FullDisk), SMALL, Vec::new(), rank).unwrap();
    assert_eq!(errno(Fixture::on(journal, Records::Writes).try_write(FIRST, "x")), Errno::NOSPC);
}

#[test]
fn held_lines_in_every_segment_are_gathered_to_make_room() {
    let geometry = Geometry { segment_len: 8192, max_segments: 4 };
    let file = Fixture::new(geometry, Records::Lines);
    let idle = |handle| Source { handle, process: 0 };
    for handle in 0..12 {
        file.write(idle(handle), &format!("held {handle}"));
        for _ in 0..20 {
            file.write(FIRST, &format!("{:400}\n", ""));
            assert_eq!(file.merge().len(), 1);
        }
    }
    for handle in 0..12 {
        file.write(idle(handle), "\n");
        assert_eq!(file.merge(), [format!("held {handle}\n")]);
    }
    assert_eq!(file.journal.usage().used_bytes, 0);
}

#[test]
fn a_file_that_cannot_be_merged_holds_up_no_other() {
    let stuck = Fixture::new(Geometry { segment_len: 8192, max_segments: 4 }, Records::Writes);
    stuck.journal.set_error(stuck.stream, Some(Errno::IO.into()));
    let other = stuck.journal.start_stream(RankId(1), FileKey(8), FileId(8), b"other").id;
    let texts: Vec<_> = (0..12).map(|number| format!("stuck {number}")).collect();
    for text in &texts {
        stuck.write(FIRST, text);
        for _ in 0..20 {
            stuck
                .journal
                .append(other, &mut Append::whole(Writer::default(), NOW, &[b'x'; 400]))
                .unwrap();
            assert_eq!(merge(&stuck.journal, other).len(), 1);
        }
    }
    assert_eq!(stuck.merge(), texts);
}

#[test]
fn a_restarted_journal_has_the_room_of_its_empty_segments() {
    let file = Fixture::new(SMALL, Records::Writes);
    let room = fill(&file).0.len();
    file.merge();
    let (journal, _) = open(SMALL, file.journal.copy_segments(), "boot").unwrap();
    assert_eq!(fill(&Fixture::on(journal, Records::Writes)).0.len(), room);
}
