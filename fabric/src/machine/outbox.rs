//! The messages that one peer has not acknowledged, cut into chunks.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use bytes::Bytes;

use super::{MessageId, Time, weight};
use crate::wire::{chunk_count, chunk_range};

pub(super) const EXPIRY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChunkId {
    pub message: u64,
    pub index: usize,
}

pub(super) struct Chunk {
    pub id: ChunkId,
    pub message_length: usize,
    pub payload: Bytes,
    pub resent: bool,
}

/// A message's bytes, in two parts that travel as one.
pub(crate) struct Content(pub Bytes, pub Bytes);

impl From<Bytes> for Content {
    fn from(bytes: Bytes) -> Self {
        Self(bytes, Bytes::new())
    }
}

impl Content {
    pub fn len(&self) -> usize {
        self.0.len() + self.1.len()
    }

    fn slice(&self, Range { start, end }: Range<usize>) -> Bytes {
        let Self(first, second) = self;
        match (start.checked_sub(first.len()), end.saturating_sub(first.len())) {
            (Some(start), end) => second.slice(start..end),
            (None, 0) => first.slice(start..end),
            (None, end) => [&first[start..], &second[..end]].concat().into(),
        }
    }
}

struct Message {
    id: MessageId,
    bytes: Content,
    queued_at: Time,
    /// One entry for each chunk sent so far.
    arrived: Vec<bool>,
}

#[derive(Default)]
pub(super) struct Outbox {
    messages: BTreeMap<u64, Message>,
    next: u64,
    /// Every message below this one has been sent whole.
    unsent: u64,
    lost: BTreeSet<ChunkId>,
    pub weight: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn floor(&self) -> u64 {
        self.messages.keys().next().copied().unwrap_or(self.next)
    }

    pub fn waiting_since(&self) -> Option<Time> {
        self.messages.values().next().map(|message| message.queued_at)
    }

    pub fn expires_at(&self) -> Option<Time> {
        Some(self.waiting_since()? + EXPIRY)
    }

    pub fn push(&mut self, now: Time, id: MessageId, bytes: Content) {
        self.weight += weight(bytes.len());
        let message = Message { id, bytes, queued_at: now, arrived: Vec::new() };
        self.messages.insert(self.next, message);
        self.next += 1;
    }

    /// The chunk to send next: the oldest lost one, or else the first that was never sent.
    pub fn peek(&self) -> Option<Chunk> {
        let id = self.lost.first().copied().or_else(|| {
            let (&message, unsent) = self.messages.range(self.unsent..).next()?;
            Some(ChunkId { message, index: unsent.arrived.len() })
        })?;
        let Message { bytes, arrived, .. } = &self.messages[&id.message];
        let payload = bytes.slice(chunk_range(bytes.len(), id.index));
        Some(Chunk { id, message_length: bytes.len(), payload, resent: id.index < arrived.len() })
    }

    /// Moves past the chunk that [`Self::peek`] gave.
    pub fn advance(&mut self, chunk: ChunkId) {
        if !self.lost.remove(&chunk)
            && let Some(message) = self.messages.get_mut(&chunk.message)
        {
            message.arrived.push(false);
            if message.arrived.len() == chunk_count(message.bytes.len()) {
                self.unsent = chunk.message + 1;
            }
        }
    }

    pub fn settle(&mut self, chunk: ChunkId, arrived: bool) {
        let Some(message) = self.messages.get_mut(&chunk.message) else { return };
        message.arrived[chunk.index] |= arrived;
        if message.arrived[chunk.index] {
            self.lost.remove(&chunk);
        } else {
            self.lost.insert(chunk);
        }
    }

    /// Removes the oldest message if it is numbered below `limit`.
    pub fn pop_below(&mut self, limit: u64) -> Option<MessageId> {
        let floor = self.floor();
        if floor < limit { self.remove(floor) } else { None }
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<MessageId> {
        if self.expires_at()? <= now { self.remove(self.floor()) } else { None }
    }

    /// Removes the oldest message if any part of it has been sent.
    pub fn pop_started(&mut self) -> Option<MessageId> {
        let started = !self.messages.values().next()?.arrived.is_empty();
        if started { self.remove(self.floor()) } else { None }
    }

    pub fn cancel(&mut self, id: MessageId) -> Option<MessageId> {
        let (&number, _) = self.messages.iter().find(|(_, message)| message.id == id)?;
        self.remove(number)
    }

    fn remove(&mut self, number: u64) -> Option<MessageId> {
        let message = self.messages.remove(&number)?;
        self.weight -= weight(message.bytes.len());
        self.lost.retain(|chunk| chunk.message != number);
        Some(message.id)
    }
}
