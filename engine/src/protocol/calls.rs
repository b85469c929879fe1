//! Calls between ranks, and what they teach: who is within reach, and what their clocks read.
//!
//! A rank that stays silent is *suspected*, and is not waited for again until it is heard from.
//! Suspicion only saves time: nothing that keeps bytes safe depends on it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rustix::io::Errno;

use super::clock::Offset;
use super::message::{Body, Message, Reply, Request, Versioned};
use super::runtime::Signal;
use super::{Action, Core, PeerStatus};
use crate::format::layout::Name;
use crate::{Error, RankId, Result, Stamp};

/// Silence is counted in polls rather than in time, so a rank that was itself suspended blames nobody.
const POLLS_PER_DEADLINE: u32 = 8;
/// The silence that is enough for a rank that an earlier owner has already waited for.
const POLLS_IF_DOUBTED: u32 = 2;
/// A rank that answers polls, but never the call, is given up on after this many deadlines.
const PATIENCE: u32 = 30;
/// The same for a call to an owner, which may take many epochs.
const OWNER_PATIENCE: u32 = 300;
const MAX_PROBE_GAP: Duration = Duration::from_secs(16);
/// Requests past this many are ignored, and their callers send them again.
const MAX_SERVING: usize = 1 << 16;
/// Past this many peers, those not heard from for an hour are forgotten.
const MAX_PEERS: usize = 1 << 16;

/// A clock error above this is worth some pings, though not more often than `CALIBRATION_GAP`.
pub const GOOD_CLOCK: Duration = Duration::from_micros(200);
const CALIBRATION_GAP: Duration = Duration::from_millis(200);
const CALIBRATION_PINGS: u32 = 8;

#[derive(Default)]
pub struct Calls {
    peers: BTreeMap<RankId, Peer>,
    pending: BTreeMap<(RankId, u64), Pending>,
    serving: BTreeSet<(RankId, u64)>,
}

#[derive(Default)]
struct Peer {
    /// Counts the messages that show that ours reach it.
    responses: u64,
    heard: Stamp,
    suspected: bool,
    /// Another rank has gone on without it, and this one has not heard from it since.
    doubted: bool,
    /// Its card is gone: it is dead, and has nothing left to merge.
    departed: bool,
    probing: bool,
    probe_gap: Duration,
    offset: Option<Offset>,
    calibrated: Option<Stamp>,
}

struct Pending {
    sent: Stamp,
    /// A reply, or `Unknown`.
    response: Option<Body>,
    arrived: Rc<Signal>,
}

pub fn is_silence(error: &Error) -> bool {
    error.errno() == Errno::HOSTUNREACH
}

pub fn unexpected(reply: &Reply) -> Error {
    Error::new(
        Errno::PROTO,
        format!("a rank gave the wrong kind of reply ({:?})", std::mem::discriminant(reply)),
    )
}

impl Core {
    fn peer<T>(&self, rank: RankId, change: impl FnOnce(&mut Peer) -> T) -> T {
        change(self.calls.borrow_mut().peers.entry(rank).or_default())
    }

    fn send(&self, to: RankId, call: u64, body: Body) {
        self.runtime.act(Action::Send { to, message: Message(Versioned::V1 { call, body }) });
    }

    /// Fails at once if `to` is suspected. A rank may call itself.
    pub(super) async fn call(self: &Rc<Self>, to: RankId, request: Request) -> Result<Reply> {
        if to == self.me {
            return self.clone().serve(to, request).await;
        }
        if !self.is_suspected(to) {
            let key = (to, self.runtime.serial());
            let reply = self.await_reply(key, request).await;
            self.calls.borrow_mut().pending.remove(&key);
            if let Some(reply) = reply {
                return reply;
            }
        }
        self.suspect(to);
        Err(Error::new(Errno::HOSTUNREACH, format!("rank {to:?} does not answer")))
    }

    /// Calls without waiting for the reply.
    pub(super) fn tell(self: &Rc<Self>, to: RankId, request: Request) {
        self.spawn(move |core| async move { drop(core.call(to, request).await) });
    }

    async fn await_reply(
        self: &Rc<Self>,
        key @ (to, call): (RankId, u64),
        request: Request,
    ) -> Option<Result<Reply>> {
        let arrived = Rc::new(Signal::default());
        self.calls
            .borrow_mut()
            .pending
            .insert(key, Pending { sent: self.now(), response: None, arrived: arrived.clone() });
        self.send(to, call, Body::Request(request.clone()));
        let patience = if matches!(request, Request::Ask(..)) { OWNER_PATIENCE } else { PATIENCE };
        let mut silent = 0;
        for _ in 0..patience * POLLS_PER_DEADLINE {
            let responses = self.peer(to, |peer| peer.responses);
            self.runtime
                .wait_until(self.now() + self.settings.deadline / POLLS_PER_DEADLINE, &arrived)
                .await;
            let response = self.calls.borrow_mut().pending.get_mut(&key)?.response.take();
            silent = if self.peer(to, |peer| peer.responses) == responses { silent + 1 } else { 0 };
            let doubted = self.peer(to, |peer| peer.doubted);
            let enough = if doubted { POLLS_IF_DOUBTED } else { POLLS_PER_DEADLINE };
            match response {
                Some(Body::Reply { reply, .. }) => return Some(reply),
                Some(_) => self.send(to, call, Body::Request(request.clone())),
                None if silent >= enough || self.is_suspected(to) => break,
                None => self.send(to, call, Body::Poll),
            }
            if silent == 1 && !self.peer(to, |peer| std::mem::replace(&mut peer.probing, true)) {
                self.spawn(move |core| core.probe(to));
            }
        }
        None
    }

    pub(super) fn receive(
        self: &Rc<Self>,
        from: RankId,
        Message(Versioned::V1 { call, body }): Message,
    ) {
        let (now, key) = (self.now(), (from, call));
        let Calls { peers, pending, serving } = &mut *self.calls.borrow_mut();
        if peers.len() >= MAX_PEERS && !peers.contains_key(&from) {
            peers.retain(|_, peer| now.since(peer.heard) < Duration::from_secs(3600));
        }
        let peer = peers.entry(from).or_default();
        if std::mem::take(&mut peer.suspected) {
            tracing::info!("rank {from:?} is within reach again");
        }
        (peer.heard, peer.departed, peer.probe_gap) = (now, false, Duration::ZERO);
        peer.doubted = false;
        match body {
            Body::Request(request) => {
                if serving.len() < MAX_SERVING && serving.insert(key) {
                    self.spawn(move |core| async move {
                        let reply = core.clone().serve(from, request).await;
                        core.calls.borrow_mut().serving.remove(&key);
                        core.send(from, call, Body::Reply { stamp: core.now(), reply });
                    });
                }
            }
            Body::Poll => self.send(
                from,
                call,
                if serving.contains(&key) { Body::Working } else { Body::Unknown },
            ),
            Body::Working => peer.responses += 1,
            Body::Reply { .. } | Body::Unknown => {
                peer.responses += 1;
                let waiting =
                    |pending: &&mut Pending| !matches!(pending.response, Some(Body::Reply { .. }));
                let Some(pending) = pending.get_mut(&key).filter(waiting) else { return };
                if let Body::Reply { stamp, .. } = body {
                    let sample = Offset::measure(pending.sent, stamp, now);
                    peer.offset = Some(peer.offset.map_or(sample, |offset| offset.refined(sample)));
                }
                pending.response = Some(body);
                pending.arrived.raise();
            }
        }
    }

    /// Boxed, because serving a request may call this rank again.
    fn serve(
        self: Rc<Self>,
        from: RankId,
        request: Request,
    ) -> LocalBoxFuture<'static, Result<Reply>> {
        async move {
            match request {
                Request::Ping => {}
                Request::Ask(file, ask) => {
                    return self.serve_ask(from, file, ask).await.map(Reply::Answer);
                }
                Request::Cut(cut) => return Ok(self.serve_cut(cut).await),
                Request::Notice(notice) => self.take_notice(&notice),
                Request::Gone { file, discard } => self.take_gone(file, discard),
                Request::Stage { file, epoch, blocks } => {
                    return self.serve_stage(file, epoch, blocks).await;
                }
                Request::Write(ticket, pin) => self.serve_write(ticket, pin).await?,
                Request::Discard(ticket) => {
                    self.holds.release(ticket.file, |hold| hold.ticket == ticket)
                }
                Request::Fetch { stream, from, len } => return self.serve_fetch(stream, from, len),
            }
            Ok(Reply::Done)
        }
        .boxed_local()
    }

    pub(super) fn is_suspected(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.suspected)
    }

    pub(super) fn has_departed(&self, rank: RankId) -> bool {
        self.calls.borrow().peers.get(&rank).is_some_and(|peer| peer.departed)
    }

    pub(super) fn doubt(&self, rank: RankId) {
        self.peer(rank, |peer| peer.doubted = true);
    }

    pub(super) fn suspect(self: &Rc<Self>, rank: RankId) {
        if rank == self.me {
            return;
        }
        if !self.peer(rank, |peer| std::mem::replace(&mut peer.suspected, true)) {
            tracing::info!("rank {rank:?} does not answer; going on without it");
        }
        if !self.has_departed(rank)
            && !self.peer(rank, |peer| std::mem::replace(&mut peer.probing, true))
        {
            self.spawn(move |core| core.probe(rank));
        }
    }

    /// Looks for a silent rank's card and pings it, ever less often.
    async fn probe(self: Rc<Self>, rank: RankId) {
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

    pub(super) async fn check_card(&self, rank: RankId) {
        let heard = self.peer(rank, |peer| peer.heard);
        if self.stat(Name::card(rank)).await.is_err_and(|error| error.errno() == Errno::NOENT) {
            self.peer(rank, |peer| {
                if peer.heard == heard {
                    (peer.departed, peer.suspected) = (true, true);
                }
            });
        }
    }

    pub(super) fn offset(&self, rank: RankId) -> Option<Offset> {
        if rank == self.me {
            return Some(Offset::default());
        }
        Some(self.calls.borrow().peers.get(&rank)?.offset?.aged(self.now()))
    }

    /// The offset of a rank's clock, measured afresh if need be. None if the rank does not answer.
    pub(super) async fn calibrate(self: &Rc<Self>, rank: RankId) -> Option<Offset> {
        let good = || self.offset(rank).is_some_and(|offset| offset.error() <= GOOD_CLOCK);
        let recent = |at: Stamp| self.now().since(at) < CALIBRATION_GAP;
        if !good() && !self.peer(rank, |peer| peer.calibrated.is_some_and(recent)) {
            let started = self.now();
            for ping in 0..CALIBRATION_PINGS {
                self.call(rank, Request::Ping).await.ok()?;
                // One slow ping may only mean that the rank was suspended.
                if good() || (ping > 0 && self.now().since(started) > CALIBRATION_GAP) {
                    break;
                }
            }
            self.peer(rank, |peer| peer.calibrated = Some(self.now()));
        }
        self.offset(rank)
    }

    pub(super) fn peer_status(&self) -> Vec<PeerStatus> {
        let calls = self.calls.borrow();
        let present = calls.peers.iter().filter(|(rank, peer)| !peer.departed && **rank != self.me);
        let status = |(rank, peer): (&RankId, &Peer)| PeerStatus {
            rank: *rank,
            reachable: !peer.suspected,
            clock_error: peer.offset.map(|offset| offset.aged(self.now()).error()),
        };
        present.map(status).collect()
    }
}
