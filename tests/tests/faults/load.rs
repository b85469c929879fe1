//! Writers that append until they are stopped or their mount dies, and remember what they were told.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use plaitfs_tests::records::{Record, Writer, check};
use plaitfs_tests::{Rank, wait_until};
use rustix::io::Errno;

pub const FILE: &str = "load.bin";

pub struct Load {
    progress: Arc<Progress>,
    thread: JoinHandle<std::io::Result<()>>,
}

/// Counts of one writer's records.
#[derive(Debug, Default)]
pub struct Progress {
    pub writer: usize,
    /// One more than `acknowledged` if a `write` failed: that record may be in the file, or not.
    pub attempted: AtomicU32,
    pub acknowledged: AtomicU32,
    pub synced: AtomicU32,
    stop: AtomicBool,
}

impl Load {
    pub fn start(rank: &Rank, writer: usize) -> Load {
        let mut file = rank.open_append(FILE);
        let progress = Arc::new(Progress { writer, ..Progress::default() });
        let shared = progress.clone();
        let thread = thread::spawn(move || {
            let mut random = fastrand::Rng::with_seed(writer as u64);
            let mut records = Writer::new(writer);
            // The last owner is this thread if the test has failed.
            while !shared.stop.load(Relaxed) && Arc::strong_count(&shared) > 1 {
                let longest = if random.u8(..100) == 0 { 200_000 } else { 1000 };
                let record = records.record(random.usize(13..longest));
                shared.attempted.store(records.written(), Relaxed);
                assert_eq!(file.write(&record)?, record.len(), "a short write");
                shared.acknowledged.store(records.written(), Relaxed);
                if random.u8(..30) == 0 {
                    file.sync_all()?;
                    shared.synced.store(records.written(), Relaxed);
                }
                thread::sleep(Duration::from_millis(2));
            }
            Ok(())
        });
        Load { progress, thread }
    }

    /// Waits until a record that is yet to be written has been synced.
    #[track_caller]
    pub fn await_sync(&self) {
        let before = self.progress.attempted.load(Relaxed);
        wait_until("the writer has synced again", || {
            self.thread.is_finished() || self.progress.synced.load(Relaxed) > before
        });
    }

    /// Requires that the writer met no error.
    #[track_caller]
    pub fn stop(self) -> Arc<Progress> {
        self.progress.stop.store(true, Relaxed);
        self.thread.join().unwrap().expect("a writer on a live rank");
        self.progress
    }

    /// Requires that the writer met no error but the death of its mount.
    #[track_caller]
    pub fn await_death(self) -> Arc<Progress> {
        let error = self.thread.join().unwrap().unwrap_err();
        let errno = Errno::from_io_error(&error);
        assert!(matches!(errno, Some(Errno::NOTCONN | Errno::CONNABORTED)), "{error}");
        self.progress
    }
}

/// Requires that `bytes` are whole records, once each and in order, with the `due` ones of each writer.
#[track_caller]
pub fn audit(
    bytes: &[u8],
    writers: &[Arc<Progress>],
    due: fn(&Progress) -> &AtomicU32,
) -> Vec<Record> {
    let records = check(bytes).unwrap();
    for progress in writers {
        let found = records.iter().filter(|record| record.writer == progress.writer).count() as u32;
        let allowed = due(progress).load(Relaxed)..=progress.attempted.load(Relaxed);
        assert!(allowed.contains(&found), "found {found} records of {progress:?}");
    }
    records
}
