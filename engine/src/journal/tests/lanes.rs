//! Lanes, with the test as their writer.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{MmapOptions, MmapRaw};
use plaitfs_lanes::grant::{Grant, Request};
use plaitfs_lanes::ring::{HEADER_LEN, MAPPED_LEN, Ring};
use tempfile::TempDir;

use super::*;

const ROOMY: Geometry = Geometry { segment_len: 64 << 10, max_segments: 64 };

struct Rig {
    file: Fixture,
    dir: TempDir,
}

struct Process {
    source: Source,
    grant: Grant,
    memory: MmapRaw,
    ring_file: File,
}

fn open_in(dir: &Path, geometry: Geometry, segments: Segments, boot: &str) -> Journal {
    let numbers = (0..4).filter(|number| dir.join(format!("lane.{number}")).exists());
    let lanes = Lanes::open(dir, numbers.collect()).unwrap();
    let segments = segments.into_iter().map(|(number, bytes)| (number, Box::new(bytes) as Memory));
    let opener = (RankId(2), Host { boot: boot.to_owned(), ..Host::default() }, Stamp::now());
    let opened = Journal::open_with_lanes(
        lanes,
        Box::new(HeapStorage),
        geometry,
        segments.collect(),
        opener,
    );
    let (journal, damage) = opened.unwrap();
    assert_eq!(damage, []);
    journal
}

impl Rig {
    fn new(geometry: Geometry, records: Records) -> Self {
        let dir = TempDir::new().unwrap();
        Self { file: Fixture::on(open_in(dir.path(), geometry, Vec::new(), "boot"), records), dir }
    }

    fn ask(&self, Source { handle, process }: Source, request: Request) -> (Grant, Option<File>) {
        let Fixture { stream, records, .. } = self.file;
        let writer = Box::new(move || Writer { pid: process as u32, task: Some(7), job: None });
        let applicant = Applicant { stream, handle, records, process: Some(process), writer };
        self.file.journal.grant(request, applicant).unwrap()
    }

    fn process(&self, source: Source) -> Process {
        let (grant, file) = self.ask(source, Request { socket: 1, ..Request::default() });
        let ring_file = file.unwrap();
        let memory = MmapOptions::new().len(MAPPED_LEN).map_raw(&ring_file).unwrap();
        Process { source, grant, memory, ring_file }
    }

    fn renew(&self, process: &mut Process, room: u64) {
        process.grant =
            self.ask(process.source, Request { lane: process.grant.lane, socket: 0, room }).0;
    }

    /// Drains the lanes.
    fn bypassed(&self) -> u64 {
        self.file.journal.usage().bypassed_records
    }

    fn recover(&self, segments: Segments) -> Vec<String> {
        merge(&open_in(self.dir.path(), ROOMY, segments, "boot"), self.file.stream)
    }

    fn kill_and_recover(&self) -> Vec<String> {
        self.recover(self.file.journal.copy_segments())
    }
}

impl Process {
    /// `meanwhile` runs in the middle of the record.
    fn try_write(&self, text: &str, meanwhile: impl FnOnce()) -> bool {
        // SAFETY: the mapping outlives the ring, which has room for the text where it says.
        unsafe {
            let ring = Ring::at(std::ptr::NonNull::new(self.memory.as_mut_ptr()).unwrap());
            ring.publish((self.grant.slot, self.grant.token), Stamp::now().0, text.len(), |place| {
                place.copy_from(text.as_ptr(), text.len());
                meanwhile();
            })
        }
    }

    #[track_caller]
    fn write(&self, texts: &[&str]) {
        assert!(texts.iter().all(|text| self.try_write(text, || ())));
    }
}

#[test]
fn lanes_and_the_kernel_keep_one_order() {
    let rig = Rig::new(ROOMY, Records::Writes);
    let (first, second) = (rig.process(FIRST), rig.process(SECOND));
    second.write(&["a", "b"]);
    first.write(&["c"]);
    second.write(&["d"]);
    rig.file.write(FIRST, "e");
    first.write(&["f", "g"]);
    assert_eq!(rig.file.merge(), ["a", "b", "c", "d", "e", "f", "g"]);
    assert_eq!(rig.bypassed(), 6);
}

#[test]
fn a_batch_can_be_cut_and_freed_in_the_middle() {
    let rig = Rig::new(ROOMY, Records::Writes);
    let (process, Fixture { journal, stream, .. }) = (rig.process(FIRST), &rig.file);
    process.write(&["one", "two"]);
    let between = Stamp::now();
    process.write(&["three", "four"]);
    assert_eq!(journal.cut(*stream, 0, between, false), Some(6));
    assert_eq!(journal.usage().used_bytes, 64 + 80, "the records share no entry");
    let (from, run) = journal.list(*stream, 3..11);
    assert_eq!((from, run.iter().map(|it| it.len).collect()), (3, vec![3, 5]));
    journal.advance(*stream, 6, 6, None);
    assert_eq!(journal.usage().backlog_bytes, 9);
    assert_eq!(journal.spans(*stream, 0, 11).pop(), Some(6..11));
    assert_eq!(rig.file.merge(), ["three", "four"]);
    assert_eq!(journal.usage().used_bytes, 0);
}

#[test]
fn a_ring_wraps_and_grows() {
    let rig = Rig::new(Geometry { segment_len: 4 << 20, max_segments: 16 }, Records::Writes);
    let (mut process, mut random) = (rig.process(FIRST), fastrand::Rng::with_seed(1));
    let mut written = Vec::new();
    for number in 0..3000 {
        let text = format!("{number}{}", "x".repeat(random.usize(..5000)));
        if !process.try_write(&text, || ()) {
            rig.renew(&mut process, text.len() as u64);
            process.write(&[&text]);
        }
        written.push(text);
        if number < 1000 && number % 30 == 0 {
            rig.bypassed();
        }
    }
    assert!(process.ring_file.metadata().unwrap().len() > 2 << 20);
    assert!(rig.file.merge() == written);
}

#[test]
fn a_record_is_not_published_after_a_close_or_a_recovery() {
    let rig = Rig::new(ROOMY, Records::Lines);
    let mut process = rig.process(FIRST);
    process.write(&["whole\nhalf"]);
    assert!(!process.try_write("late", || rig.file.flush(FIRST).unwrap()));
    assert!(!process.try_write("later", || ()));
    assert_eq!(rig.file.merge(), ["whole\n", "half"]);
    rig.renew(&mut process, 0);
    process.write(&["again\n"]);
    assert!(!process.try_write("late", || assert_eq!(rig.kill_and_recover(), ["again\n"])));
}

#[test]
fn a_record_goes_before_a_call_that_is_under_way_and_after_one_that_has_returned() {
    let (rig, call) = (Rig::new(ROOMY, Records::Writes), TestCall::default());
    let (mut first, second) = (rig.process(FIRST), rig.process(SECOND));
    rig.file.piece(FIRST, "long ", false, call.likely()).unwrap();
    second.write(&["during"]);
    rig.renew(&mut first, 0);
    assert!(!first.try_write("inside", || ()));
    rig.file.piece(FIRST, "call", true, call.possible()).unwrap();
    call.finish();
    second.write(&["after"]);
    assert_eq!(rig.file.merge(), ["during", "long call", "after"]);
}

#[test]
fn recovery_continues_a_held_line_at_the_position_that_the_stream_had_reached() {
    let rig = Rig::new(ROOMY, Records::Lines);
    let process = rig.process(FIRST);
    process.write(&["merged\n"]);
    assert_eq!(rig.file.merge(), ["merged\n"]);
    rig.file.write(FIRST, "begun ");
    process.write(&["and ended\n", "unfinished"]);
    let journal = open_in(rig.dir.path(), ROOMY, rig.file.journal.copy_segments(), "boot");
    assert_eq!(fs::read_dir(rig.dir.path()).unwrap().count(), 0);
    assert_eq!(journal.spans(rig.file.stream, 0, u64::MAX).pop(), Some(7..33));
    assert_eq!(merge(&journal, rig.file.stream), ["begun and ended\n", "unfinished"]);
}

#[test]
fn a_kill_anywhere_in_a_step_neither_loses_nor_repeats_a_record() {
    for entries_written in 0..=2 {
        let rig = Rig::new(ROOMY, Records::Lines);
        let process = rig.process(FIRST);
        process.write(&["line\nhalf"]);
        rig.bypassed();
        process.write(&[" more\n"]);
        // Takes back the step's last stores: the cursor, the seal, and some of the entries.
        let ledger = File::options().write(true).open(rig.dir.path().join("ledger.0")).unwrap();
        ledger.write_all_at(&[0; 8], 16).unwrap();
        let mut segments = rig.file.journal.copy_segments();
        for (number, text) in ["line", "half"].into_iter().enumerate() {
            let erased = if number < entries_written { 41..62 } else { 0..64 };
            super::recovery::entry(&mut segments, text)[erased].fill(0);
        }
        assert_eq!(rig.recover(segments).concat(), "line\nhalf more\n", "{entries_written}");
    }
}

#[test]
fn after_a_reboot_a_lane_goes_to_lost_and_found() {
    let rig = Rig::new(ROOMY, Records::Lines);
    rig.process(FIRST).write(&["one\n", "two\n"]);
    let journal = open_in(rig.dir.path(), ROOMY, Vec::new(), "another boot");
    let [stray] = &journal.streams()[..] else { panic!("not one stream") };
    assert_eq!(
        (stray.file, journal.read(stray.id, 0, 8).unwrap()),
        (FileId::default(), b"one\ntwo\n".into())
    );
}

#[test]
fn a_lane_waits_for_room_and_is_not_overtaken() {
    let rig = Rig::new(Geometry { segment_len: 1024, max_segments: 4 }, Records::Writes);
    let process = rig.process(FIRST);
    let texts: Vec<_> = (0..200).map(|number| format!("{number:100}")).collect();
    process.write(&texts.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(rig.file.try_write(SECOND, "later"), Err(Refusal::Full));
    assert!(!process.try_write("later", || ()));
    assert_eq!(rig.file.journal.backlog(rig.file.stream).unwrap().end, u64::MAX);
    rig.file.journal.close(rig.file.stream, FIRST.handle, NOW);
    let merged: Vec<_> = (0..10).flat_map(|_| rig.file.merge()).collect();
    assert_eq!(merged, texts);
    assert!(rig.file.journal.retire(rig.file.stream));
}

#[test]
fn a_sync_that_began_while_a_lane_lagged_ends_though_later_records_are_pending() {
    let rig = Rig::new(Geometry { segment_len: 1024, max_segments: 4 }, Records::Writes);
    let (process, Fixture { journal, stream, .. }) = (rig.process(FIRST), &rig.file);
    process.write(&["x".repeat(100).as_str(); 200]);
    let (mut end, mut merged) = (journal.settle_end(*stream, u64::MAX), 0);
    for _ in 0..10 {
        assert_eq!(journal.has_merged(*stream, end), merged == 200);
        merged += rig.file.merge().len();
        end = journal.settle_end(*stream, end);
    }
    rig.file.write(SECOND, "later");
    assert_eq!(journal.settle_end(*stream, end), 200 * 100);
    assert!(journal.has_merged(*stream, end));
}

#[test]
fn scribbles_and_truncations_harm_only_their_own_process() {
    for seed in 0..300 {
        let (rig, mut random) = (Rig::new(ROOMY, Records::Lines), fastrand::Rng::with_seed(seed));
        let (vandal, other) = (rig.process(FIRST), rig.process(SECOND));
        vandal.write(&["a\n", "bb", "ccc\n", "d"]);
        other.write(&["kept\n"]);
        for _ in 0..random.usize(1..8) {
            let at = [0, 64, HEADER_LEN as u64][random.usize(..3)]
                + random.u64(..96) / random.u64(1..13);
            vandal.ring_file.write_all_at(&[random.u8(..)], at).unwrap();
        }
        if seed % 5 == 0 {
            vandal.ring_file.set_len(random.u64(..2) * HEADER_LEN as u64).unwrap();
        }
        if seed % 2 == 0 {
            rig.bypassed();
        }
        let journal = open_in(rig.dir.path(), ROOMY, rig.file.journal.copy_segments(), "boot");
        let end = journal.cut(rig.file.stream, 0, Stamp::MAX, true).unwrap();
        let bytes = journal.read(rig.file.stream, 0, end as usize).unwrap();
        assert_eq!(memchr::memmem::find_iter(&bytes, b"kept\n").count(), 1, "seed {seed}");
    }
}

/// The samples lack their trailing zeros.
#[test]
fn a_version_1_lane_and_batch_are_recovered() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/lanes-v1");
    let sample = |name| {
        let mut bytes = fs::read(samples.join(name)).unwrap();
        bytes.resize(64 << 10, 0);
        bytes
    };
    let dir = TempDir::new().unwrap();
    for name in ["lane.0", "ledger.0"] {
        fs::write(dir.path().join(name), sample(name)).unwrap();
    }
    let journal = open_in(dir.path(), ROOMY, vec![(0, sample("segment.0"))], "boot");
    let stream = journal.streams()[0].id;
    let records = journal.list(stream, 0..u64::MAX).1;
    assert!(
        records.iter().all(|record| record.writer == Writer { pid: 1, task: Some(7), job: None })
    );
    assert_eq!(merge(&journal, stream), ["one\n", "two\n", "three\n", "four\n"]);
}
