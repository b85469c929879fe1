//! Lets the kernel keep the name of a busy directory for a moment, so that a path does not cost a request for each step.
//!
//! Such a *lease* is granted only under a *flag*: a shared lock on the directory's byte of `.plait/backing.json`, raised
//! before the lookup began. Whoever renames or removes a directory looks for other ranks' flags afterwards, and if there
//! is one, outwaits any lease that could have the old name. No rank is called, so their number does not matter.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plaitfs::locate::{LockKind, Reach, filesystem_of};
use plaitfs_engine::backing::Backing;
use plaitfs_engine::{Result, Stamp};

use super::identity::{Identity, Seen};
use super::nodes::stat_at;
use super::ranges::{Range, board, conflict, set_lock};
use super::views::View;

/// The kernel rounds it up to its tick, and adds one: 20 ms at most.
const LEASE: Duration = Duration::from_millis(10);
/// A lookup that took longer gets no lease.
const SLOWEST_LOOKUP: Duration = Duration::from_millis(10);
/// What is left of it after those two allows for a process that is slow to take its answer.
const OUTWAIT: Duration = Duration::from_millis(100);

/// A directory is busy once it has been looked up so often, with no longer gap than that.
const BUSY_LOOKUPS: u32 = 4;
const BUSY_GAP: Duration = Duration::from_millis(20);
const MAX_FLAGS: usize = 256;
/// Beacons are below this byte.
const FIRST_BYTE: u64 = 1 << 62;

/// A directory's last lookup, and how many came in close succession.
pub type Bustle = Mutex<(Stamp, u32)>;

struct Flag {
    /// A later directory with its inode number is not busy for that.
    dir: Identity,
    raised: Stamp,
    used: Stamp,
}

#[derive(Default)]
struct Flags {
    /// Open while it has any.
    board: Option<File>,
    by_byte: HashMap<u64, Flag>,
}

pub struct Leases {
    backing: Arc<Backing>,
    /// Other ranks are known to see this one's locks.
    possible: bool,
    /// Held while the backing is called, so a lookup never waits for it.
    flags: Mutex<Flags>,
}

fn byte_of(inode: u64) -> u64 {
    FIRST_BYTE + inode % (FIRST_BYTE / 2)
}

impl Flags {
    fn raise(&mut self, backing: &Backing, byte: u64, dir: Identity) -> Result<()> {
        let board = match &mut self.board {
            Some(board) => board,
            none => none.insert(board(backing)?),
        };
        set_lock(board, libc::F_RDLCK, Range::byte(byte))?;
        let now = Stamp::now();
        self.by_byte.insert(byte, Flag { dir, raised: now, used: now });
        Ok(())
    }

    fn lower_unused(&mut self) {
        let (Self { board, by_byte }, now) = (self, Stamp::now());
        let unused: Vec<_> = by_byte.extract_if(|_, it| now.since(it.used) > OUTWAIT).collect();
        board.take_if(|_| by_byte.is_empty());
        for (byte, _) in unused {
            // One that stays up only makes others wait.
            board.iter().for_each(|board| _ = set_lock(board, libc::F_UNLCK, Range::byte(byte)));
        }
    }
}

impl Leases {
    pub fn new(backing: Arc<Backing>) -> Result<Self> {
        let possible = filesystem_of(backing.path())?.reach(LockKind::Fcntl) == Reach::EveryRank;
        Ok(Self { backing, possible, flags: Mutex::default() })
    }

    /// How long the kernel may keep the name that a lookup, begun at `started`, has found.
    pub fn grant(&self, View { node, mirror, .. }: &View, started: Stamp) -> Duration {
        // A rename on this rank waits for nothing, and does not move the name in the mirror.
        let flags =
            (self.possible && node.is_dir() && mirror.is_none()).then(|| self.flags.try_lock());
        let Some(mut flags) = flags.flatten() else { return Duration::ZERO };
        let (byte, now) = (byte_of(node.inode), Stamp::now());
        if let Some(flag) = flags.by_byte.get_mut(&byte).filter(|flag| flag.dir == node.identity) {
            flag.used = now;
            let sound = flag.raised < started && now.since(started) < SLOWEST_LOOKUP;
            return if sound { LEASE } else { Duration::ZERO };
        }
        let (last, count) = &mut *node.bustle.lock();
        *count = if now.since(std::mem::replace(last, now)) < BUSY_GAP { *count + 1 } else { 1 };
        if *count == BUSY_LOOKUPS {
            *count = 0;
            if flags.by_byte.len() == MAX_FLAGS {
                flags.lower_unused();
            }
            if flags.by_byte.len() < MAX_FLAGS {
                // Without its flag, a directory is only slower.
                let _ = flags.raise(&self.backing, byte, node.identity);
            }
        }
        Duration::ZERO
    }

    /// Call it now and then.
    pub fn lower_unused(&self) {
        let mut flags = self.flags.lock();
        flags.lower_unused();
        // Nobody would see flags on a file that has been replaced, as after a purge.
        let is_gone = |board: &File| !stat_at(board, "").is_ok_and(|stat| stat.stx_nlink > 0);
        if flags.board.as_ref().is_some_and(is_gone) {
            *flags = Flags::default();
        }
    }

    /// Returns once no other rank's kernel can have the names that these files have just lost.
    pub fn outwait<'a>(&self, files: impl IntoIterator<Item = &'a Seen>) {
        let mut dirs = files.into_iter().filter(|seen| seen.identity.kind.is_dir());
        if self.possible && dirs.any(|dir| self.is_flagged(dir.stat.stx_ino) != Ok(false)) {
            self.outwait_all();
        }
    }

    /// Returns once every lease that has been granted, on any rank, is over.
    pub fn outwait_all(&self) {
        if self.possible {
            std::thread::sleep(OUTWAIT);
        }
    }

    /// By another rank: a descriptor's own locks are not in its way.
    fn is_flagged(&self, inode: u64) -> Result<bool> {
        let test = |board: &File| conflict(board, libc::F_WRLCK, Range::byte(byte_of(inode)));
        let found = match &self.flags.lock().board {
            Some(board) => test(board),
            None => test(&board(&self.backing)?),
        };
        Ok(found?.is_some())
    }
}
