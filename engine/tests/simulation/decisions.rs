//! Reads each frame as it is decided, so that the ledger knows what a call that failed has done.

use std::collections::{BTreeMap, BTreeSet};

use plaitfs_engine::backing::Op;
use plaitfs_engine::format::envelope::Enveloped;
use plaitfs_engine::format::frame::{Frame, Work};
use plaitfs_engine::format::index::Entry;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::format::listing::{Head, Item, Phase};
use plaitfs_engine::{FileId, FileKey, RankId};

use crate::ledger::Ledger;
use crate::scenario::Climate;
use crate::server::{Inode, Server};
use crate::sharing::Numbering;
use crate::world::World;

#[derive(Default)]
pub struct Decisions {
    /// For each file, the edit that its frame lists last.
    latest: BTreeMap<FileId, u64>,
    made: BTreeSet<u64>,
}

fn head(name: &Name) -> Option<(FileKey, Head)> {
    let ["files", key, item] = name.as_str().split('/').collect::<Vec<_>>()[..] else {
        return None;
    };
    let Item::Head(head) = Item::parse(item)? else { return None };
    Some((FileKey(key.parse().ok()?), head))
}

fn staged<T: Enveloped>(server: &Server, rank: RankId, at: u64) -> Option<T> {
    let log = &server.inodes[server.find(&Name::stage(rank)).ok()?];
    T::decode(log.read(at as usize, usize::MAX)).ok()
}

/// The numbers of the records that a head's epoch appends.
fn appended(server: &Server, ledger: &Ledger, head: Head) -> Vec<usize> {
    let Some(frame) = staged::<Frame>(server, head.rank, head.at) else { return Vec::new() };
    let (mut numbers, mut numbering) = (Vec::new(), Numbering::default());
    for block in frame.entries() {
        let mut at = block.staged_at;
        while at < block.staged_at + u64::from(block.len)
            && let Some(entry) = staged::<Entry>(server, block.stager, at)
        {
            at += entry.encode().len() as u64;
            if let Entry::Batch(batch) = entry {
                let writers =
                    batch.records().map(|it| batch.authors[it.unwrap().author as usize].writer);
                numbers.extend(writers.map(|writer| numbering.next(ledger, writer)));
            }
        }
    }
    numbers
}

impl World {
    /// `op` has taken effect.
    pub fn note_decision(&mut self, daemon: usize, op: &Op) {
        let Op::Rename { from, to } = op else { return };
        let Some(((_, old), (key, new))) = head(from).zip(head(to)) else { return };
        if new.epoch == old.epoch {
            return;
        }
        let Frame { state, work, writers, .. } =
            staged(&self.server, new.rank, new.at).expect("a head names a frame that is not there");
        let last = (!old.is_finished()).then(|| staged::<Frame>(&self.server, old.rank, old.at));
        if let Some(Frame { work: Work::AppendOnce { unstaged, .. }, state: was, .. }) =
            last.flatten()
        {
            if let Work::AppendOnce { .. } = work {
                self.reached.insert("another rank finishes an unstaged append");
            } else if was.edits == state.edits {
                self.reached.insert("an unstaged append is undone");
                let alone = unstaged.iter().any(|it| it.keeper == it.holder);
                let excused = alone || self.scenario.climate == Climate::Stormy;
                assert!(excused, "the loss of one rank has cost a copy of the file");
            }
        }
        // A crash may have undone the file's first edit.
        if state.edits.is_empty() {
            self.decisions.latest.remove(&state.id);
        }
        let Some((id, pin)) = state.edits.last().zip(state.pin) else { return };
        if self.decisions.latest.insert(state.id, id.0) == Some(id.0) {
            return;
        }
        assert!(self.decisions.made.insert(id.0), "an edit was made twice");
        let main = self.server.find(&Name::item(key, Item::Pin(pin)));
        if let (Ok(main), Work::Truncate | Work::Move { .. }) = (main, &work) {
            let cut = if let Work::Move { old } = work { old } else { pin };
            if let Ok(cut) = self.server.find(&Name::item(key, Item::Pin(cut))) {
                let Inode { file, bytes, .. } = &self.server.inodes[cut];
                self.ledger.cut_from_removed(*file, bytes.get(state.len as usize..).unwrap_or(&[]));
            }
            // The frame's other writer, if it has one, is the rank that wanted the edit.
            let editor = writers.iter().find(|rank| **rank != new.rank);
            let daemon = editor.map_or(daemon, |rank| rank.0 as u32 as usize);
            self.ledger.truncation_decided(self.server.inodes[main].file, daemon, self.now);
            if matches!(old.phase, Phase::Writing { .. }) {
                self.reached.insert("a truncation overtakes an unfinished epoch");
                for number in appended(&self.server, &self.ledger, old) {
                    self.ledger.records[number].overtaken = true;
                }
            }
        }
    }

    /// A crash may undo a decision, which can then be made anew.
    pub fn forget_decisions(&mut self) {
        self.decisions.made.clear();
    }
}
