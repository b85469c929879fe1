//! What calls teach: who is within reach, and what their clocks read.
//!
//! A rank that stays silent is *suspected*, and is not waited for again until it is heard from.
//! One whose view of the backing hangs or fails is *sick*, and gets no work that others can do. Both
//! only save time: nothing that keeps bytes safe depends on them.

use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use super::{Peer, Wait};
use crate::format::layout::Name;
use crate::protocol::clock::Offset;
use crate::protocol::message::{Body, Request};
use crate::protocol::{Core, Incident, PeerStatus};
use crate::store::Known;
use crate::{FileKey, RankId, Stamp};

/// How long the error of a relayed clock stands for those that follow, and how long it is shown.
const RELAYED_ERROR_KEPT: Duration = Duration::from_secs(10);
const RELAYED_ERROR_SHOWN: Duration = Duration::from_secs(600);
/// How many deadlines a rank counts as sick for, after the last sign of it.
const CONVALESCENCE: u32 = 15;
const MAX_PROBE_GAP: Duration = Duration::from_secs(16);

/// A clock error above this is worth some pings, though not more often than `CALIBRATION_GAP`.
pub const GOOD_CLOCK: Duration = Duration::from_micros(200);
const CALIBRATION_GAP: Duration = Duration::from_millis(200);
const CALIBRATION_PINGS: u32 = 8;

impl Core {
    pub(in crate::protocol) fn is_suspected(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.suspected)
    }

    pub(in crate::protocol) fn is_sick(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.sick_until > Some(self.now()))
    }

    /// Whether a rank can be given work on the backing.
    pub(in crate::protocol) fn is_fit(&self, rank: RankId) -> bool {
        !self.is_suspected(rank) && !self.is_sick(rank)
    }

    pub(super) fn mark_sick(&self, rank: RankId, about: Option<FileKey>, symptom: &impl Display) {
        if !self.is_sick(rank) {
            let about = self.about(about);
            self.note(Incident::Sickness, format_args!("rank {rank:?} is sick{about}: {symptom}"));
        }
        self.peer(rank, |peer| {
            peer.sick_until = Some(self.now() + self.settings.deadline * CONVALESCENCE)
        });
    }

    fn about(&self, key: Option<FileKey>) -> String {
        key.map_or(String::new(), |key| format!(" for {}", self.name_of(key)))
    }

    pub(in crate::protocol) fn is_in_doubt(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.suspected || peer.doubted)
    }

    pub(in crate::protocol) fn is_dated(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.dated)
    }

    pub(in crate::protocol) fn has_departed(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.departed)
    }

    pub(in crate::protocol) fn doubt(&self, rank: RankId) {
        self.peer(rank, |peer| peer.doubted = true);
    }

    pub(in crate::protocol) fn suspect(self: &Rc<Self>, rank: RankId, about: Option<FileKey>) {
        if rank == self.me {
            return;
        }
        if !self.peer(rank, |peer| std::mem::replace(&mut peer.suspected, true)) {
            let about = self.about(about);
            self.note(
                Incident::Suspicion,
                format_args!("rank {rank:?} does not answer{about}; going on without it"),
            );
        }
        if !self.has_departed(rank)
            && !self.peer(rank, |peer| std::mem::replace(&mut peer.probing, true))
        {
            self.spawn(move |core| core.probe(rank));
        }
    }

    /// Looks for a silent rank's card and pings it, ever less often.
    pub(super) async fn probe(self: Rc<Self>, rank: RankId) {
        loop {
            self.check_card(rank).await;
            if !self.is_suspected(rank) || self.has_departed(rank) {
                break;
            }
            self.send(rank, self.runtime.serial(), Body::Request(Request::Ping));
            let gap = self.peer(rank, |peer| {
                peer.probe_gap =
                    (peer.probe_gap * 2).clamp(Duration::from_millis(250), MAX_PROBE_GAP);
                peer.probe_gap
            });
            self.runtime.sleep(gap).await;
            if gap == MAX_PROBE_GAP || !self.is_suspected(rank) {
                break;
            }
        }
        self.peer(rank, |peer| peer.probing = false);
    }

    pub(in crate::protocol) async fn check_card(&self, rank: RankId) {
        let heard = self.peer(rank, |peer| peer.heard);
        if let Ok(Known::No(_)) = self.store().stat(&Name::card(rank)).await {
            self.peer(rank, |peer| {
                if peer.heard == heard {
                    (peer.departed, peer.suspected) = (true, true);
                }
            });
        }
    }

    pub(in crate::protocol) fn offset(&self, rank: RankId) -> Option<Offset> {
        if rank == self.me {
            return Some(Offset::default());
        }
        Some(self.calls.borrow().peers.get(&rank)?.offset?.aged(self.now()))
    }

    /// The offset of a rank's clock, measured afresh if need be. None if the rank does not answer.
    pub(in crate::protocol) async fn calibrate(self: &Rc<Self>, rank: RankId) -> Option<Offset> {
        self.calibrate_with(rank, Wait::Full).await
    }

    pub(in crate::protocol) async fn calibrate_with(
        self: &Rc<Self>,
        rank: RankId,
        wait: Wait,
    ) -> Option<Offset> {
        let good = || self.offset(rank).is_some_and(|offset| offset.error() <= GOOD_CLOCK);
        let recent = |at: Stamp| self.now().since(at) < CALIBRATION_GAP;
        if !good() && !self.peer(rank, |peer| peer.calibrated.is_some_and(recent)) {
            let started = self.now();
            for ping in 0..CALIBRATION_PINGS {
                self.call_with(rank, Request::Ping, wait).await.ok()?;
                // One slow ping may only mean that the rank was suspended.
                if good() || (ping > 0 && self.now().since(started) > CALIBRATION_GAP) {
                    break;
                }
            }
            self.peer(rank, |peer| peer.calibrated = Some(self.now()));
        }
        self.offset(rank)
    }

    /// Stamps that came through `relay` were converted with this error, which the status must show.
    pub(in crate::protocol) fn note_relayed_error(&self, relay: RankId, error: Duration) {
        let now = self.now();
        let stands =
            |(worst, at): (Duration, Stamp)| worst > error && now.since(at) < RELAYED_ERROR_KEPT;
        self.peer(relay, |peer| {
            peer.relayed_error =
                peer.relayed_error.filter(|old| stands(*old)).or(Some((error, now)))
        });
    }

    pub(in crate::protocol) fn peer_status(&self, now: Stamp) -> Vec<PeerStatus> {
        let calls = self.calls.borrow();
        let present = calls.peers.iter().filter(|(rank, peer)| !peer.departed && **rank != self.me);
        let status = |(rank, peer): (&RankId, &Peer)| PeerStatus {
            rank: *rank,
            reachable: !peer.suspected,
            sick: peer.sick_until > Some(now),
            clock_error: peer.offset.map(|offset| offset.aged(self.now()).error()).max(
                peer.relayed_error
                    .filter(|(_, at)| self.now().since(*at) < RELAYED_ERROR_SHOWN)
                    .map(|(error, _)| error),
            ),
        };
        present.map(status).collect()
    }
}
