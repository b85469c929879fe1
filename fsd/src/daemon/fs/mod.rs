//! The filesystem that a mount shows: the backing, with appends diverted to the journal.
//!
//! Methods here may block. `fuse/` translates the kernel's requests to them, and chooses the thread.

mod append;
mod attrs;
mod bypass;
mod callers;
mod contents;
mod handles;
mod listings;
mod locks;
mod moves;
mod names;
mod nesting;
mod nodes;
mod owners;
mod probes;
mod pulse;
mod sharing;
mod threads;
mod unlocking;
mod waits;
mod writers;
mod xattrs;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use plaitfs::locate::MountInfo;
use plaitfs_config::FileRules;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::journal::Journal;
use plaitfs_engine::{RankId, Result, Stamp};

pub use self::append::Piece;
pub use self::attrs::{Attr, Changes};
pub use self::listings::Listed;
pub use self::locks::{Lock, Range};
pub use self::names::Created;
pub use self::waits::Caller;
use crate::driver::Engine;

pub struct Fs {
    backing: Arc<Backing>,
    journal: Arc<Journal>,
    engine: Engine,
    rules: FileRules,
    info: MountInfo,
    /// Root serves other users, and acts on the backing as them.
    site_wide: bool,
    wall_offset: i64,
    nodes: nodes::Nodes,
    handles: RwLock<HashMap<u64, Arc<handles::Handle>>>,
    dirs: Mutex<HashMap<u64, Arc<Mutex<std::os::fd::OwnedFd>>>>,
    next_handle: AtomicU64,
    journal_ns: AtomicU64,
    callers: callers::Callers,
    /// For preloaded processes to map.
    pulse: std::fs::File,
    kept: Arc<unlocking::Kept>,
    waits: waits::Waits,
    writers: writers::Writers,
    sharing: sharing::Sharing,
}

impl Fs {
    pub fn new(
        rank: RankId,
        backing: Arc<Backing>,
        journal: Arc<Journal>,
        engine: Engine,
        rules: FileRules,
        info: MountInfo,
        site_wide: bool,
    ) -> Result<Self> {
        Ok(Self {
            nodes: nodes::Nodes::new(&backing)?,
            pulse: bypass::start(journal.clone())?,
            kept: unlocking::Kept::tended(engine.clone())?,
            backing,
            journal,
            engine,
            rules,
            info,
            site_wide,
            wall_offset: Stamp::wall_offset(),
            handles: RwLock::default(),
            dirs: Mutex::default(),
            next_handle: AtomicU64::new(1),
            journal_ns: AtomicU64::new(0),
            callers: callers::Callers::default(),
            waits: waits::Waits::default(),
            writers: writers::Writers::default(),
            sharing: sharing::Sharing::new(rank),
        })
    }

    /// The nanoseconds that appends have spent here.
    pub fn journal_time(&self) -> u64 {
        self.journal_ns.load(Relaxed)
    }

    pub fn is_site_wide(&self) -> bool {
        self.site_wide
    }
}
