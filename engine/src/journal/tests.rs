//! A journal with one stream, and the means to write to it, merge it and kill it.

mod lanes;
mod recovery;
mod room;
mod rules;
mod spills;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use plaitfs_config::Records;

use super::*;
use crate::RankId;
use crate::format::Writer;

const SMALL: Geometry = Geometry { segment_len: 1024, max_segments: 4 };
const LARGE: Geometry = Geometry { segment_len: 2 << 20, max_segments: 4 };
const NOW: Stamp = Stamp(1);
const FIRST: Source = Source { handle: 1, process: 1 };
const SECOND: Source = Source { handle: 2, process: 2 };
const NOTHING: [&str; 0] = [];

type Segments = Vec<(u32, Vec<u8>)>;

/// A system call that returns when the test says so.
#[derive(Clone, Default)]
struct TestCall(Arc<AtomicBool>);

impl TestCall {
    fn likely(&self) -> More {
        More::Likely(Box::new(self.clone()))
    }

    fn possible(&self) -> More {
        More::Possible(Box::new(self.clone()))
    }

    fn finish(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Call for TestCall {
    fn has_returned(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

fn open(
    geometry: Geometry,
    segments: Segments,
    boot: &str,
) -> Result<(Journal, Vec<Damage>), Error> {
    let segments = segments.into_iter().map(|(number, bytes)| (number, Box::new(bytes) as Memory));
    let host = Host { boot: boot.to_owned(), ..Host::default() };
    Journal::open(Box::new(HeapStorage), geometry, segments.collect(), (RankId(2), host, NOW))
}

/// Takes a stream's records out, as an epoch would.
fn merge(journal: &Journal, id: StreamId) -> Vec<String> {
    let (mut records, end) = (Vec::new(), journal.cut(id, 0, Stamp::MAX, false).unwrap());
    loop {
        let (mut position, run) = journal.list(id, 0..end);
        if run.is_empty() {
            return records;
        }
        for record in run {
            let bytes = journal.read(id, position, record.len as usize).unwrap();
            assert_eq!(crc32fast::hash(&bytes), record.crc);
            records.push(String::from_utf8(bytes).unwrap());
            position += record.len;
        }
        journal.advance(id, position, position, None);
    }
}

struct Fixture {
    journal: Journal,
    stream: StreamId,
    records: Records,
}

impl Fixture {
    fn new(geometry: Geometry, records: Records) -> Self {
        Self::on(open(geometry, Vec::new(), "boot").unwrap().0, records)
    }

    fn on(journal: Journal, records: Records) -> Self {
        let stream = journal.start_stream(RankId(1), FileKey(7), FileId(7), b"file").id;
        Self { journal, stream, records }
    }

    /// Appends as the daemon does, which abandons what has failed.
    fn piece(
        &self,
        source: Source,
        text: &str,
        continues: bool,
        more: More,
    ) -> Result<(), Refusal> {
        let whole = Append::whole(Writer::default(), NOW, text.as_bytes());
        let mut append = Append { source, records: self.records, continues, more, ..whole };
        self.journal.append(self.stream, &mut append).inspect_err(|refusal| {
            if let Refusal::Failed(error) = refusal {
                self.journal.abandon(self.stream, &append, error);
            }
        })
    }

    fn try_write(&self, source: Source, text: &str) -> Result<(), Refusal> {
        self.piece(source, text, false, More::No)
    }

    fn write(&self, source: Source, text: &str) {
        self.try_write(source, text).unwrap();
    }

    fn flush(&self, source: Source) -> Result<(), Error> {
        self.journal.flush(self.stream, source, NOW)
    }

    fn merge(&self) -> Vec<String> {
        merge(&self.journal, self.stream)
    }
}

fn errno(outcome: Result<(), Refusal>) -> Errno {
    let Err(Refusal::Failed(error)) = outcome else { panic!("no failure, but {outcome:?}") };
    error.errno()
}

impl Journal {
    /// The position of the first record in `span`, and the records from there on.
    pub(crate) fn list(&self, id: StreamId, span: std::ops::Range<u64>) -> (u64, Vec<RecordInfo>) {
        let mut records = Vec::new();
        (self.describe(id, span, (u64::MAX, u64::MAX), |record| records.push(record)).from, records)
    }
}
