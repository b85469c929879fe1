//! Tells which ranks may be about to release a lock on a file, so that a refused attempt asks only those.
//!
//! A *beacon* is a shared lock on one byte of `.plait/backing.json`, whose offset is made of the file's inode
//! number and the rank's id. It writes nothing, and ends with its rank. A clash of offsets costs a needless call.

use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use plaitfs_engine::format::layout::{Name, PEERS};
use plaitfs_engine::{RankId, Result};

use crate::fs::names::{Names, Range, board, conflict, set_lock};

const FILE_BITS: u32 = 22;
const RANK_BITS: u32 = 40;

pub struct Beacons {
    names: Arc<Names>,
    /// Those that had cards at the last look.
    ranks: Mutex<Arc<[RankId]>>,
}

fn region(inode: u64) -> Range {
    let start = inode.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILE_BITS) << RANK_BITS;
    Range { start, last: start + ((1 << RANK_BITS) - 1) }
}

fn offset(inode: u64, rank: RankId) -> u64 {
    region(inode).start + rank.0 as u64 % (1 << RANK_BITS)
}

impl Beacons {
    pub fn new(names: Arc<Names>) -> Self {
        Self { names, ranks: Mutex::default() }
    }

    /// It lasts until the descriptor is closed.
    pub fn raise(&self, inode: u64) -> Result<File> {
        let (file, at) = (board(self.names.backing())?, offset(inode, self.names.rank()));
        set_lock(&file, libc::F_RDLCK, Range::byte(at))?;
        Ok(file)
    }

    /// The ranks of a file's first `most` beacons. This rank may be among them.
    pub fn find(&self, inode: u64, most: usize) -> Result<Vec<RankId>> {
        let (file, mut unseen, mut found) =
            (board(self.names.backing())?, vec![region(inode)], Vec::new());
        while let Some(range) = unseen.pop().filter(|_| found.len() < most) {
            let Some((_, beacon)) = conflict(&file, libc::F_WRLCK, range)? else { continue };
            found.push(beacon.start);
            if range.start < beacon.start {
                unseen.push(Range { last: beacon.start - 1, ..range });
            }
            if beacon.last < range.last {
                unseen.push(Range { start: beacon.last + 1, ..range });
            }
        }
        if found.is_empty() {
            return Ok(Vec::new());
        }
        let among = |ranks: &[RankId]| -> Vec<_> {
            ranks.iter().copied().filter(|rank| found.contains(&offset(inode, *rank))).collect()
        };
        let known = among(&self.ranks.lock());
        if known.len() >= found.len() {
            return Ok(known);
        }
        let cards = self.names.backing().list(&Name::top(PEERS))?;
        let ranks: Arc<[RankId]> = cards.iter().filter_map(|name| name.parse().ok()).collect();
        *self.ranks.lock() = ranks.clone();
        Ok(among(&ranks))
    }
}
