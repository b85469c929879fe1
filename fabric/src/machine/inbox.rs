//! Puts one peer's chunks back together, and its messages back in order.

use std::collections::BTreeMap;

use super::weight;
use crate::wire::{chunk_count, chunk_range};

/// The most that all peers together can make us hold, whole or in part, before it is read.
pub(super) const MAX_HELD: usize = 256 << 20;

struct Partial {
    /// Up to the furthest chunk so far, so that those which come in order are written only once.
    bytes: Vec<u8>,
    length: usize,
    arrived: Vec<bool>,
    missing: usize,
}

#[derive(Default)]
pub(super) struct Inbox {
    /// Every message below this one was delivered or skipped.
    pub delivered: u64,
    partial: BTreeMap<u64, Partial>,
    pub weight: usize,
}

impl Inbox {
    /// Drops what the sender has given up on.
    pub fn skip_to(&mut self, floor: u64) {
        self.delivered = self.delivered.max(floor);
        while let Some(entry) = self.partial.first_entry().filter(|entry| *entry.key() < floor) {
            self.weight -= weight(entry.remove().length);
        }
    }

    /// Stores a chunk, unless its message would not fit beside the `held` bytes of all peers.
    pub fn accept(
        &mut self,
        message: u64,
        length: usize,
        index: usize,
        payload: &[u8],
        held: usize,
    ) -> bool {
        if message < self.delivered {
            return true;
        }
        if !self.partial.contains_key(&message) {
            // Messages that came early must leave room for those that they wait for.
            let limit = if message == self.delivered { MAX_HELD } else { MAX_HELD / 2 };
            if held + weight(length) > limit {
                return false;
            }
            self.weight += weight(length);
        }
        let partial = self.partial.entry(message).or_insert_with(|| {
            let missing = chunk_count(length);
            Partial {
                bytes: Vec::with_capacity(length),
                length,
                arrived: vec![false; missing],
                missing,
            }
        });
        if partial.length != length {
            return false;
        }
        if !std::mem::replace(&mut partial.arrived[index], true) {
            let range = chunk_range(length, index);
            if partial.bytes.len() <= range.start {
                partial.bytes.resize(range.start, 0);
                partial.bytes.extend_from_slice(payload);
            } else {
                partial.bytes[range].copy_from_slice(payload);
            }
            partial.missing -= 1;
        }
        true
    }

    /// The next message in order, if it is whole.
    pub fn pop(&mut self) -> Option<Vec<u8>> {
        let entry = self.partial.first_entry()?;
        if *entry.key() != self.delivered || entry.get().missing > 0 {
            return None;
        }
        let bytes = entry.remove().bytes;
        self.delivered += 1;
        self.weight -= weight(bytes.len());
        Some(bytes)
    }
}
