//! The truncations and overwrites that still void something. Each is known by its offset in the
//! index, and voids only batches before that.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Edits {
    /// Index offsets and lengths, both rising: a cut makes earlier, longer ones pointless.
    cuts: Vec<(u64, u64)>,
    /// Disjoint ranges by their starts: the end, and the index offset of the latest overwrite.
    overwrites: BTreeMap<u64, (u64, u64)>,
}

impl Edits {
    pub fn count(&self) -> usize {
        self.cuts.len() + self.overwrites.len()
    }

    pub fn truncate(&mut self, at: u64, len: u64) {
        self.cuts.truncate(self.cuts.partition_point(|(_, earlier)| *earlier < len));
        self.cuts.push((at, len));
        self.clear(len..u64::MAX);
    }

    /// `last_batch` is the index offset of the latest batch.
    pub fn overwrite(&mut self, at: u64, mut bytes: Range<u64>, last_batch: u64) {
        if bytes.is_empty() {
            return;
        }
        self.clear(bytes.clone());
        // Neighbours with no batch between them void the same batches, so one range serves both.
        if let Some((&start, &(end, earlier))) = self.overwrites.range(..bytes.start).next_back()
            && end == bytes.start
            && earlier > last_batch
        {
            bytes.start = start;
        }
        self.overwrites.insert(bytes.start, (bytes.end, at));
    }

    fn clear(&mut self, bytes: Range<u64>) {
        while let Some((&start, &(end, at))) = self.overwrites.range(..bytes.end).next_back()
            && end > bytes.start
        {
            self.overwrites.remove(&start);
            if start < bytes.start {
                self.overwrites.insert(start, (bytes.start, at));
            }
            if end > bytes.end {
                self.overwrites.insert(bytes.end, (end, at));
            }
        }
    }

    /// The least length to which the file was cut, from this index offset on.
    pub fn limit_from(&self, at: u64) -> u64 {
        let first = self.cuts.partition_point(|(cut_at, _)| *cut_at < at);
        self.cuts.get(first).map_or(u64::MAX, |(_, len)| *len)
    }

    /// The parts of `bytes` that were overwritten from this index offset on, in order.
    pub fn overwritten(&self, bytes: Range<u64>, from: u64) -> impl Iterator<Item = Range<u64>> {
        let before = self.overwrites.range(..bytes.start).next_back();
        (before.into_iter().chain(self.overwrites.range(bytes.clone())))
            .filter(move |(_, (_, at))| *at >= from)
            .map(move |(start, (end, _))| bytes.start.max(*start)..bytes.end.min(*end))
            .filter(|part| !part.is_empty())
    }
}
