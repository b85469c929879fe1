//! Calls between ranks: making them, waiting for them, and matching replies to them.

mod peers;
mod serve;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;

pub use self::peers::GOOD_CLOCK;
use super::clock::Offset;
use super::message::{Body, Message, Reply, Request, Versioned};
use super::runtime::Signal;
use super::{Action, Core};
use crate::error::Kind;
use crate::format::frame::{Frame, Work};
use crate::{Error, FileKey, RankId, Result, Stamp};

/// Silence is counted in polls rather than in time, so a rank that was itself suspended blames nobody.
const POLLS_PER_DEADLINE: u32 = 8;
/// The silence that is enough for a rank that an earlier owner has already waited for.
const POLLS_IF_DOUBTED: u32 = 2;
/// A rank that answers polls, and is not stalled, but never replies, is given up on after this many
/// deadlines.
const PATIENCE: u32 = 30;
/// The same for a call to an owner, which may take many epochs.
const OWNER_PATIENCE: u32 = 300;
/// Either is extended, so many times, by this for each block of an epoch that is being written.
const MAX_EXTENSIONS: u32 = 3;
const BLOCK_TIME: Duration = Duration::from_secs(1);
/// A rank that keeps saying that it never got a request cannot decode it.
const MAX_UNKNOWN: u32 = 6;
/// Requests past this many are ignored, and their callers send them again.
const MAX_SERVING: usize = 1 << 16;
/// Past this many peers, those not heard from for an hour are forgotten.
const MAX_PEERS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Full,
    /// For a rank that the caller can go round. Its silence is not yet held against it.
    Brief,
}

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
    /// Its view of the backing has hung or failed, so it gets no work that others can do until then.
    sick_until: Option<Stamp>,
    /// How much of the time up to then it has been stalled, with older stalls counting for less.
    stalled: (Duration, Stamp),
    /// It runs a release from before the tree.
    dated: bool,
    probing: bool,
    probe_gap: Duration,
    offset: Option<Offset>,
    calibrated: Option<Stamp>,
    /// The worst recent error of the clocks that were reached through it, and when that was.
    relayed_error: Option<(Duration, Stamp)>,
}

struct Pending {
    sent: Stamp,
    /// A reply, or `Unknown`.
    response: Option<Body>,
    /// The rank is sick, and stalled just now.
    hopeless: bool,
    /// The file that the call is about.
    about: Option<FileKey>,
    arrived: Rc<Signal>,
}

/// Why a call has no reply.
enum Unanswered {
    Silent,
    Stalled,
}

pub fn silence(rank: RankId) -> Error {
    Error::new(Errno::HOSTUNREACH, format!("rank {rank:?} does not answer")).of_kind(Kind::Silence)
}

pub fn is_silence(error: &Error) -> bool {
    error.kind() == Kind::Silence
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
        self.call_with(to, request, Wait::Full).await
    }

    pub(super) async fn call_with(
        self: &Rc<Self>,
        to: RankId,
        request: Request,
        wait: Wait,
    ) -> Result<Reply> {
        if to == self.me {
            return self.clone().serve(to, request).await;
        }
        let about = request.file();
        if !self.is_suspected(to) {
            let key = (to, self.runtime.serial());
            let reply = self.await_reply(key, request, wait).await;
            self.calls.borrow_mut().pending.remove(&key);
            match reply {
                Ok(reply) => return reply,
                Err(Unanswered::Stalled) => {
                    let error =
                        Error::new(Errno::IO, format!("the backing does not answer rank {to:?}"));
                    return Err(error.of_kind(Kind::Silence));
                }
                Err(Unanswered::Silent) if wait == Wait::Brief => {
                    self.tell(to, Request::Ping);
                    return Err(silence(to));
                }
                Err(Unanswered::Silent) => {}
            }
        }
        self.suspect(to, about);
        Err(silence(to))
    }

    /// Calls without waiting for the reply.
    pub(super) fn tell(self: &Rc<Self>, to: RankId, request: Request) {
        self.spawn(move |core| async move { drop(core.call(to, request).await) });
    }

    async fn await_reply(
        self: &Rc<Self>,
        key @ (to, call): (RankId, u64),
        request: Request,
        wait: Wait,
    ) -> Result<Result<Reply>, Unanswered> {
        let arrived = Rc::new(Signal::default());
        self.calls.borrow_mut().pending.insert(
            key,
            Pending {
                sent: self.now(),
                response: None,
                hopeless: false,
                about: request.file(),
                arrived: arrived.clone(),
            },
        );
        self.send(to, call, Body::Request(request.clone()));
        let for_owner = matches!(request, Request::Ask(..) | Request::Petition(..));
        let patience = if for_owner { OWNER_PATIENCE } else { PATIENCE };
        let (mut silent, mut unknown) = (0, 0);
        let (mut limit, mut extensions) =
            (u64::from(patience * POLLS_PER_DEADLINE), 0..MAX_EXTENSIONS);
        for polls in 0.. {
            if polls == limit && extensions.next().is_some() {
                limit += Box::pin(self.polls_for_writing(&request)).await;
            }
            if polls == limit {
                break;
            }
            let responses = self.peer(to, |peer| peer.responses);
            self.runtime
                .wait_until(self.now() + self.settings.deadline / POLLS_PER_DEADLINE, &arrived)
                .await;
            let (response, hopeless) = match self.calls.borrow_mut().pending.get_mut(&key) {
                Some(pending) => (pending.response.take(), pending.hopeless),
                None => unreachable!("the caller removes it"),
            };
            silent = if self.peer(to, |peer| peer.responses) == responses { silent + 1 } else { 0 };
            let doubted = wait == Wait::Brief || self.peer(to, |peer| peer.doubted);
            unknown += u32::from(matches!(response, Some(Body::Unknown)) && request.is_recent());
            let enough = if doubted { POLLS_IF_DOUBTED } else { POLLS_PER_DEADLINE };
            match response {
                Some(Body::Reply { reply, .. }) => return Ok(reply),
                _ if hopeless => return Err(Unanswered::Stalled),
                Some(_) if wait == Wait::Brief && unknown >= POLLS_IF_DOUBTED => break,
                Some(_) if unknown >= MAX_UNKNOWN => {
                    self.peer(to, |peer| peer.dated = true);
                    let message = format!("rank {to:?} seems to run an older plaitfs");
                    tracing::warn!("{message}; files that it has open are merged without relays");
                    return Ok(Err(Error::new(Errno::AGAIN, message)));
                }
                Some(_) => self.send(to, call, Body::Request(request.clone())),
                None if silent >= enough || self.is_suspected(to) => break,
                None => self.send(to, call, Body::Poll),
            }
            if silent == 1 && !self.peer(to, |peer| std::mem::replace(&mut peer.probing, true)) {
                self.spawn(move |core| core.probe(to));
            }
        }
        Err(Unanswered::Silent)
    }

    /// An ordered round may take hours to write, and whoever took it over would start again.
    async fn polls_for_writing(&self, request: &Request) -> u64 {
        let key = match request {
            Request::Ask(file, _) | Request::Petition(file, _) => file.key,
            Request::Write(ticket, _) => ticket.file.key,
            _ => return 0,
        };
        let head = self.store().glance(key).await.ok().and_then(|listing| listing.head());
        let Some(head) = head.filter(|head| !head.is_finished()) else { return 0 };
        let Ok(Frame { work: Work::Append(blocks), .. }) = self.store().read_frame(key, head).await
        else {
            return 0;
        };
        (BLOCK_TIME * blocks.len() as u32)
            .div_duration_f64(self.settings.deadline / POLLS_PER_DEADLINE) as u64
    }

    /// A rank is sick once one operation is overdue by a deadline, or several for most of one. One that
    /// is only busy is stalled at few polls.
    fn take_stall(self: &Rc<Self>, key @ (rank, _): (RankId, u64), overdue: Duration) {
        let (now, deadline) = (self.now(), self.settings.deadline);
        self.measure_pace();
        if !self.outpaces(overdue) {
            return;
        }
        let stalled = self.peer(rank, |Peer { stalled: (sum, at), .. }| {
            let passed = now.since(std::mem::replace(at, now));
            *sum = sum.saturating_sub(passed / 3) + passed.min(deadline / POLLS_PER_DEADLINE);
            *sum
        });
        if stalled >= deadline / 2 || overdue >= deadline || self.is_sick(rank) {
            let about = self.calls.borrow_mut().pending.get_mut(&key).and_then(|pending| {
                pending.hopeless = true;
                pending.arrived.raise();
                pending.about
            });
            self.mark_sick(
                rank,
                about,
                &format!("the backing has not answered it for {overdue:.1?}"),
            );
        }
    }

    /// If it is the backing that has failed this rank, tells one that was waiting for it.
    pub(super) fn confess(&self, to: RankId, call: u64, error: &Error) {
        if error.kind() == Kind::Fault {
            self.report(error);
            self.send(to, call, Body::Failing(error.clone()));
        }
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
                peer.dated &= !request.needs_tree();
                if serving.len() < MAX_SERVING && serving.insert(key) {
                    self.spawn(move |core| async move {
                        let reply = core.clone().serve(from, request).await;
                        core.calls.borrow_mut().serving.remove(&key);
                        if let Err(error) = &reply {
                            core.confess(from, call, error);
                        }
                        core.send(from, call, Body::Reply { stamp: core.now(), reply });
                    });
                }
            }
            Body::Poll if serving.contains(&key) => {
                self.send(from, call, self.stall().map_or(Body::Working, Body::Stalled))
            }
            Body::Poll => self.send(from, call, Body::Unknown),
            Body::Working => peer.responses += 1,
            Body::Stalled(overdue) => {
                peer.responses += 1;
                self.spawn(async move |core| core.take_stall(key, overdue));
            }
            Body::Failing(error) => {
                let about = pending.get(&key).and_then(|pending| pending.about);
                self.spawn(async move |core| core.mark_sick(from, about, &error));
            }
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
}
