//! A main file with an index, and a model of who wrote each of its bytes.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use plaitfs_engine::backing::{Backing, birth_of};
use plaitfs_engine::format::Writer;
use plaitfs_engine::format::envelope::Enveloped;
use plaitfs_engine::format::frame::State;
use plaitfs_engine::format::index::{Author, BatchBuilder, Entry, Origin};
use plaitfs_engine::format::layout::{Name, STATE_DIR};
use plaitfs_engine::format::listing::{Head, Item, Phase};
use plaitfs_engine::history::{Extent, History, Query, Source};
use plaitfs_engine::{Epoch, FileId, FileKey, RankId};
use rustix::fs::{AtFlags, StatxFlags};
use tempfile::TempDir;

/// Task `t` runs on rank `t % RANKS`, and the last of `TASKS` has no number.
pub const RANKS: u32 = 3;
pub const TASKS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum By {
    /// The task and time of a record.
    Task(u32, i64),
    Overwrite,
    Other,
    Unknown,
}

pub struct Sample {
    pub dir: TempDir,
    pub path: PathBuf,
    pub main: File,
    pub index: File,
    pub state: State,
    pub model: Vec<By>,
    /// Of the next record. Each is a nanosecond after the one before.
    pub time: i64,
    head: Head,
}

fn in_state(dir: &Path, name: Name) -> PathBuf {
    dir.join(STATE_DIR).join(name.as_str())
}

impl Sample {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let path = Backing::create(dir.path()).unwrap().path().join("job.log");
        let main = File::create_new(&path).unwrap();
        let wanted = StatxFlags::INO | StatxFlags::BTIME;
        let stat = rustix::fs::statx(&main, c"", AtFlags::EMPTY_PATH, wanted).unwrap();
        let state = State {
            id: FileId(7),
            epoch: Epoch(0),
            inode: stat.stx_ino,
            birth: birth_of(main.as_fd(), &stat),
            path: b"job.log".into(),
            pin: None,
            len: 0,
            index_len: 0,
            indexed: false,
            members: Vec::new(),
            unconfirmed: Vec::new(),
            edits: Vec::new(),
        };
        let (key, rank) = (FileKey(state.inode), RankId(1));
        let head = Head { id: state.id, epoch: state.epoch, rank, at: 0, phase: Phase::Done };
        fs::create_dir(in_state(dir.path(), Name::state(key))).unwrap();
        let index = File::create(in_state(dir.path(), Name::item(key, Item::Head(head)))).unwrap();
        let mut sample =
            Self { dir, path, main, index, state, model: Vec::new(), time: 1000, head };
        sample.snapshot();
        sample
    }

    pub fn index_path(&self) -> PathBuf {
        in_state(self.dir.path(), Name::item(FileKey(self.state.inode), Item::Head(self.head)))
    }

    pub fn index_len(&self) -> u64 {
        self.index.metadata().unwrap().len()
    }

    pub fn set_phase(&mut self, phase: Phase) {
        let old = self.index_path();
        self.head.phase = phase;
        fs::rename(old, self.index_path()).unwrap();
    }

    pub fn enter(&mut self, entry: Entry) {
        self.index.write_all(&entry.encode()).unwrap();
    }

    pub fn snapshot(&mut self) {
        self.enter(Entry::Snapshot(State { len: self.len(), ..self.state.clone() }));
    }

    pub fn len(&self) -> u64 {
        self.model.len() as u64
    }

    /// An epoch of records, each with its task.
    pub fn append<B: AsRef<[u8]>>(&mut self, records: impl IntoIterator<Item = (u32, B)>) {
        self.state.epoch = self.state.epoch.next();
        let (offset, mut all) = (self.len(), Vec::new());
        let mut batch = BatchBuilder::new(self.state.epoch, offset);
        for (task, bytes) in records {
            let bytes = bytes.as_ref();
            batch.push(task, self.time, bytes.len() as u64, crc32fast::hash(bytes));
            self.model.extend(std::iter::repeat_n(By::Task(task, self.time), bytes.len()));
            all.extend_from_slice(bytes);
            self.time += 1;
        }
        self.main.write_all_at(&all, offset).unwrap();
        // Origins are in another order in each batch, as they are in real ones.
        let shift = self.state.epoch.0 as u32;
        let origin = |position| {
            let rank = (position + shift) % RANKS;
            Origin { rank: RankId(u128::from(rank) + 100), host: format!("node{rank}") }
        };
        let author = |task| Author {
            origin: (task + RANKS - shift % RANKS) % RANKS,
            writer: Writer {
                pid: task,
                task: Some(task).filter(|task| task + 1 < TASKS),
                job: None,
            },
            late: false,
        };
        let batch =
            batch.finish((0..RANKS).map(origin).collect(), (0..TASKS).map(author).collect());
        self.enter(Entry::Batch(batch));
    }

    pub fn append_from_outside(&mut self, bytes: &[u8]) {
        self.main.write_all_at(bytes, self.len()).unwrap();
        self.model.extend(bytes.iter().map(|_| By::Other));
    }

    pub fn truncate(&mut self, len: u64) {
        self.main.set_len(len).unwrap();
        self.model.resize(len as usize, By::Other);
        self.enter(Entry::Truncate { len });
    }

    pub fn overwrite(&mut self, offset: u64, len: u64) {
        self.main.write_all_at(&vec![b'#'; len as usize], offset).unwrap();
        self.model.resize(self.len().max(offset + len) as usize, By::Other);
        let replaced = self.model[offset as usize..][..len as usize].iter_mut();
        replaced.filter(|by| **by != By::Other).for_each(|by| *by = By::Overwrite);
        self.enter(Entry::Overwrite { offset, len });
    }

    pub fn backing(&self) -> Backing {
        Backing::open(self.dir.path()).unwrap()
    }

    pub fn history(&self) -> History {
        History::open(self.backing(), &self.path, None).unwrap()
    }
}

/// Who wrote each byte that a query visits.
pub fn writers(history: &History, query: &Query) -> Vec<By> {
    let mut found = Vec::new();
    let walked = history.walk(query, |span| {
        let by = match span.source {
            Source::Appended(record) if record.extent == Extent::Missing => return Ok(()),
            Source::Appended(record) => {
                let task = record.author.writer.pid;
                assert_eq!(record.origin.host, format!("node{}", task % RANKS));
                By::Task(task, record.time)
            }
            Source::Overwritten => By::Overwrite,
            Source::Foreign => By::Other,
            Source::Unindexed => By::Unknown,
        };
        found.extend(std::iter::repeat_n(by, span.len as usize));
        Ok(())
    });
    walked.unwrap();
    found
}
