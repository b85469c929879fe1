//! One direction of one pair of rails: whether it works, how fast, and what is under way on it.

use std::{collections::VecDeque, time::Duration};

use super::{Time, outbox::ChunkId};
use crate::wire::{CHUNK, Seen};

/// Heartbeats are rare, since many ranks may share a few cores. They quicken when a message is
/// overdue, because their answers are what reveals a lost packet.
const HEARTBEAT: Duration = Duration::from_secs(1);
const HEARTBEAT_IF_DOWN: Duration = Duration::from_millis(500);
const OVERDUE: Duration = Duration::from_millis(200);
/// A link that leaves a packet unanswered for this long is down.
const SILENCE: Duration = Duration::from_millis(500);
/// From going down to the first new connection. A peer that is merely busy answers before then.
const FIRST_REDIAL: Duration = Duration::from_millis(1500);
/// Longer for the very first connection, which is slow when all ranks make theirs at once.
const FIRST_REDIAL_IF_NEW: Duration = Duration::from_millis(4500);
/// An answer older than this proves nothing: the peer may be about to forget us.
const STALE: Duration = Duration::from_secs(30);

/// A link carries this much time's worth of bytes at once, within the bounds below.
const WINDOW_SECONDS: f64 = 0.02;
const MIN_WINDOW: usize = 4 * CHUNK;
const MAX_WINDOW: usize = 32 * CHUNK;
/// Half of what one acknowledgement can describe.
const MAX_IN_FLIGHT: usize = 64;
/// Smaller packets measure latency, not speed.
pub(super) const BULK: usize = CHUNK / 4;
/// Measurements of speed fade with this time constant.
const SPEED_MEMORY: Duration = Duration::from_millis(200);

pub(super) struct Link {
    pub rail: usize,
    pub remote_rail: usize,
    /// The number of the last packet sent, and of the last that asked for an answer.
    sent: u64,
    asked: u64,
    acknowledged: u64,
    /// The last packet sent before the link last went down. Until `late_until`, news of such a
    /// packet means a busy peer; after that, it says nothing of the link.
    down_after: u64,
    late_until: Time,
    answered_at: Option<Time>,
    unanswered_since: Option<Time>,
    /// `None` calls for a heartbeat at once.
    pub asked_at: Option<Time>,
    /// Set while the link is down.
    pub redial_at: Option<Time>,
    in_flight: VecDeque<Flight>,
    in_flight_bytes: usize,
    speed: Speed,
}

struct Flight {
    number: u64,
    chunk: ChunkId,
    bytes: usize,
    sent_at: Time,
}

/// Bytes acknowledged over the time that the link spent on them.
struct Speed {
    bytes: f64,
    seconds: f64,
    measured_at: Time,
}

impl Speed {
    fn measure(&mut self, now: Time, bytes: usize, sent_at: Time) {
        let weight = (-(now - self.measured_at).div_duration_f64(SPEED_MEMORY)).exp();
        let busy = now - sent_at.max(self.measured_at);
        self.bytes = self.bytes * weight + bytes as f64;
        self.seconds = self.seconds * weight + busy.as_secs_f64();
        self.measured_at = now;
    }

    fn bytes_per_second(&self) -> f64 {
        self.bytes / self.seconds.max(1e-6)
    }
}

impl Link {
    pub fn new((rail, remote_rail): (usize, usize)) -> Self {
        Self {
            rail,
            remote_rail,
            sent: 0,
            asked: 0,
            acknowledged: 0,
            down_after: 0,
            late_until: Time::ZERO,
            answered_at: None,
            unanswered_since: None,
            asked_at: None,
            redial_at: None,
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            // Slow enough for the least window, and light enough for one measurement to replace it.
            speed: Speed { bytes: 1.0, seconds: 1e-6, measured_at: Time::ZERO },
        }
    }

    /// Starts afresh for a new session. The connection is the same, so a link that is down stays so.
    pub fn renew(&mut self) {
        *self = Self { redial_at: self.redial_at, ..Self::new((self.rail, self.remote_rail)) };
    }

    /// Whether the link answered when last asked, however long ago.
    pub fn has_answered(&self) -> bool {
        self.answered_at.is_some()
    }

    pub fn is_up(&self, now: Time) -> bool {
        self.answered_at.is_some_and(|at| now < at + STALE)
    }

    pub fn has_room(&self) -> bool {
        let window = (self.speed.bytes_per_second() * WINDOW_SECONDS) as usize;
        self.in_flight.len() < MAX_IN_FLIGHT
            && self.in_flight_bytes < window.clamp(MIN_WINDOW, MAX_WINDOW)
    }

    /// Seconds until `bytes` more would have arrived.
    pub fn cost(&self, now: Time, bytes: usize) -> f64 {
        // A link that once looked slow would otherwise never be measured again.
        if bytes >= BULK && self.in_flight.is_empty() && now > self.speed.measured_at + SPEED_MEMORY
        {
            return 0.0;
        }
        (self.in_flight_bytes + bytes) as f64 / self.speed.bytes_per_second()
    }

    /// Numbers the next packet.
    pub fn number(&mut self, now: Time, wants_answer: bool) -> u64 {
        self.sent += 1;
        if wants_answer {
            self.asked = self.sent;
            self.unanswered_since.get_or_insert(now);
            self.asked_at = Some(now);
        }
        self.sent
    }

    /// Notes that the packet last numbered carries a chunk.
    pub fn carry(&mut self, now: Time, chunk: ChunkId, bytes: usize) {
        self.in_flight.push_back(Flight { number: self.sent, chunk, bytes, sent_at: now });
        self.in_flight_bytes += bytes;
    }

    /// Reports to `settle` each chunk that has arrived (true) or was overtaken and so lost (false).
    pub fn acknowledge(&mut self, now: Time, seen: Seen, mut settle: impl FnMut(ChunkId, bool)) {
        if seen.highest <= self.acknowledged || seen.highest > self.sent {
            return;
        }
        self.acknowledged = seen.highest;
        if seen.highest > self.down_after || now < self.late_until {
            self.answered_at = Some(now);
            self.unanswered_since = (seen.highest < self.asked).then_some(now);
            self.redial_at = None;
        }
        while let Some(flight) = self.in_flight.pop_front_if(|one| one.number <= seen.highest) {
            self.in_flight_bytes -= flight.bytes;
            let arrived = seen.has_arrived(flight.number);
            if arrived && flight.bytes >= BULK {
                self.speed.measure(now, flight.bytes, flight.sent_at);
            }
            settle(flight.chunk, arrived);
        }
    }

    /// When the next heartbeat is due, given when the oldest unacknowledged message was queued.
    pub fn heartbeat_at(&self, now: Time, waiting_since: Option<Time>) -> Time {
        let Some(asked_at) = self.asked_at else { return now };
        if !self.is_up(now) {
            return asked_at + HEARTBEAT_IF_DOWN;
        }
        let overdue = waiting_since.map(|since| since.max(asked_at) + OVERDUE);
        overdue.unwrap_or(Time::MAX).min(asked_at + HEARTBEAT)
    }

    /// When the link goes down unless an answer comes.
    pub fn silent_at(&self) -> Option<Time> {
        self.unanswered_since.filter(|_| self.redial_at.is_none()).map(|since| since + SILENCE)
    }

    /// Returns the chunks under way. They stay on record, since a late answer saves a resend.
    pub fn go_down(&mut self, now: Time) -> impl Iterator<Item = ChunkId> {
        self.answered_at = None;
        self.down_after = self.sent;
        let pause = if self.acknowledged == 0 { FIRST_REDIAL_IF_NEW } else { FIRST_REDIAL };
        self.redial_at = Some(now + pause);
        self.late_until = now + pause;
        self.in_flight.iter().map(|flight| flight.chunk)
    }
}
