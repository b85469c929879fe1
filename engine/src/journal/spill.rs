//! Lets a record that lasts until a close outgrow the journal.
//!
//! While the journal is short of room, the start of such a record is moved to a file in the backing, its
//! *spill*. A stub takes the place of those parts, and is held, sealed and recovered as they would have been.

use serde::{Deserialize, Serialize};

use super::entry::{HEADER_LEN, Header, Kind};
use super::stream::{Draft, Stream};
use super::{Inner, Journal, Source};
use crate::format::layout::Name;
use crate::{Error, RankId, StreamId};

/// A record that takes less of the journal is not worth a file.
const MIN_ROOM: usize = 16 << 10;

/// The payload of a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spill {
    rank: RankId,
    nonce: u64,
    /// Of the record's bytes that are on stable storage there.
    pub len: u64,
    pub crc: u32,
}

impl Spill {
    pub fn name(&self) -> Name {
        Name::spill(self.rank, self.nonce)
    }

    pub(super) fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(payload).ok().filter(|spill: &Self| (1..1 << 48).contains(&spill.len))
    }
}

/// Bytes that are to be added to a spill.
pub(crate) struct Transfer {
    /// As it is before them.
    pub spill: Spill,
    pub bytes: Vec<u8>,
    pub origin: Origin,
}

/// Which parts they are of.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    stream: StreamId,
    source: Source,
    /// How many of the draft's parts, with any stub, and the numbers in the last one's header.
    count: usize,
    last: (u32, u64),
}

impl Stream {
    /// How many of a draft's parts are of calls that have returned, and the room that they would free.
    fn spillable(&self, log: &super::Log, source: Source, draft: &Draft) -> (usize, u64) {
        let (count, len) = match self.is_in_call(source) {
            true => (draft.before_call, draft.len - draft.call_len),
            false => (draft.parts.len(), draft.len),
        };
        let spilled = log.spill(draft.parts[0]).map_or(0, |spill| spill.len + HEADER_LEN as u64);
        (count, len + (count * HEADER_LEN) as u64 - spilled)
    }
}

impl Inner {
    /// With how many of its parts can go.
    pub(super) fn longest_to_spill(&self) -> Option<(StreamId, Source, usize)> {
        let least = MIN_ROOM.min(self.log.geometry.segment_len / 16) as u64;
        let candidates = self.streams.values().flat_map(|stream| {
            stream.drafts.iter().filter(|(_, draft)| draft.may_spill).map(|(source, draft)| {
                let (count, room) = stream.spillable(&self.log, *source, draft);
                (room, (stream.info.id, *source, count))
            })
        });
        candidates.filter(|(room, _)| *room >= least).max_by_key(|(room, _)| *room).map(|it| it.1)
    }

    /// Says whether the draft was still there.
    fn put_stub(&mut self, origin: Origin, spill: Spill) -> Result<bool, Error> {
        let Origin { stream: id, source, count, last } = origin;
        let draft = self.streams.get(&id.serial).and_then(|stream| stream.drafts.get(&source));
        let part = draft.and_then(|draft| draft.parts.get(count - 1));
        if part.is_none_or(|at| self.log.header(*at).draft() != last) {
            return Ok(false);
        }
        let payload = postcard::to_stdvec(&spill).expect("a Vec grows");
        self.log.overdraft = true;
        let room = self.make_room(id.serial, payload.len());
        self.log.overdraft = false;
        let (stream, log) = self.stream_and_log(id.serial);
        if room.is_err() {
            let full =
                || Error::new(rustix::io::Errno::NOSPC, "the journal has no room for a stub");
            return Err(log.storage_error.clone().unwrap_or_else(full));
        }
        let writer = log.header(stream.drafts[&source].parts[0]).writer();
        let header = Header::new(Kind::Stub, id.serial, writer, &payload).in_draft(last.0, last.1);
        let stub = stream.push(log, header, &payload);
        let draft = stream.drafts.get_mut(&source).expect("it was found under this lock");
        draft.parts.splice(..count, [stub]).for_each(|at| log.spend(at));
        draft.before_call = draft.before_call.saturating_sub(count - 1);
        Ok(true)
    }
}

impl Journal {
    /// About `limit` bytes to spill, if the journal needs the room. A new spill gets the `nonce`.
    pub(crate) fn next_transfer(
        &self,
        limit: u64,
        nonce: impl FnOnce() -> u64,
    ) -> Option<Transfer> {
        let inner = self.inner.lock();
        let log = &inner.log;
        let pressed = log.is_filling() || log.storage_error.is_some();
        let (stream, source, count) = pressed.then(|| inner.longest_to_spill())??;
        let parts = &inner.streams[&stream.serial].drafts[&source].parts[..count];
        let before = log.spill(parts[0]);
        let (mut bytes, mut count) = (Vec::new(), usize::from(before.is_some()));
        while count < parts.len() && (bytes.len() as u64) < limit {
            bytes.extend_from_slice(log.payload(parts[count]));
            count += 1;
        }
        let fresh = || Spill { rank: stream.rank, nonce: nonce(), len: 0, crc: 0 };
        let origin = Origin { stream, source, count, last: log.header(parts[count - 1]).draft() };
        Some(Transfer { spill: before.unwrap_or_else(fresh), bytes, origin })
    }

    /// Frees the parts of a transfer, if it gave a `spill` that has them on stable storage.
    pub(crate) fn end_transfer(
        &self,
        origin: Origin,
        before: Spill,
        spill: Result<Spill, Error>,
    ) -> Result<(), Error> {
        let mut inner = self.inner.lock();
        let kept = spill.and_then(|spill| inner.put_stub(origin, spill));
        if before.len == 0 && kept != Ok(true) {
            inner.log.spent_spills.push(before);
        }
        self.room.notify_all();
        kept.map(drop)
    }

    /// While there is one, writers to a journal that only a spill could relieve get it.
    pub(crate) fn set_spill_error(&self, error: Option<Error>) {
        self.inner.lock().spill_error = error;
        self.room.notify_all();
    }

    /// The spills of a stream's records that have bytes from `from` up to `to`, with their positions.
    pub(crate) fn spills(&self, id: StreamId, from: u64, to: u64) -> Vec<(u64, Spill)> {
        let mut inner = self.inner.lock();
        let spills = inner.stream(id).into_iter().flat_map(|stream| stream.spills.range(..to));
        spills.filter(|(at, spill)| *at + spill.len > from).map(|(at, it)| (*at, *it)).collect()
    }

    /// Leaves a gap for a spill that is gone.
    pub(crate) fn drop_spill(&self, id: StreamId, position: u64) {
        self.inner.lock().with(id, |stream, log| {
            let number = stream.places.partition_point(|place| place.position < position);
            let stub = stream.spills.remove(&position).and_then(|_| stream.places.remove(number));
            stub.inspect(|place| log.discard(place.at));
        });
    }

    /// The spills that can be removed. After a reboot, two stubs may stand for one.
    pub(crate) fn take_spent_spills(&self) -> Vec<Name> {
        let mut inner = self.inner.lock();
        let spent = std::mem::take(&mut inner.log.spent_spills);
        let kept = || inner.streams.values().flat_map(|stream| stream.spills.values());
        let is_free = |spill: &&Spill| kept().all(|other| other.nonce != spill.nonce);
        spent.iter().filter(is_free).map(Spill::name).collect()
    }
}
