//! Making calls, waiting for them, and matching replies to them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use rustix::io::Errno;

use super::pace::Pace;
use super::roster::{Peer, Roster};
use crate::clock::Estimate;
use crate::command::Action;
use crate::error::Kind;
use crate::format::layout::Name;
use crate::operations::Operations;
use crate::report::{Incident, PeerStatus, Report};
use crate::runtime::{Runtime, Shared, Signal};
use crate::settings::{Settings, Tree};
use crate::stage::Stage;
use crate::store::Known;
use crate::wire::{Body, Message, Reply, Request};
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
/// Requests past this many are ignored, and their callers send them again.
const MAX_SERVING: usize = 1 << 16;
/// How many deadlines a rank counts as sick for, after the last sign of it.
const CONVALESCENCE: u32 = 15;
const MAX_PROBE_GAP: Duration = Duration::from_secs(16);
/// A clock error above this is worth some pings, though not more often than `CALIBRATION_GAP`.
const GOOD_CLOCK: Duration = Duration::from_micros(200);
const CALIBRATION_GAP: Duration = Duration::from_millis(200);
const CALIBRATION_PINGS: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Full,
    /// For a rank that the caller can go round. Its silence is not yet held against it.
    Brief,
}

/// A request for one of this rank's roles, from another rank or from this one.
pub struct Incoming {
    pub from: RankId,
    /// The rank that passed it on, if one did.
    pub relay: Option<RankId>,
    pub request: Request,
    pub reply: oneshot::Sender<Result<Reply>>,
}

pub struct Peers {
    pub(super) me: RankId,
    pub(super) tree: Tree,
    pub(super) runtime: Runtime,
    deadline: Duration,
    disk: Operations,
    stage: Rc<Stage>,
    report: Report,
    incoming: mpsc::UnboundedSender<Incoming>,
    state: Shared<State>,
}

/// A peer, and the number that the caller has given the call.
type CallId = (RankId, u64);

struct State {
    roster: Roster,
    pace: Pace,
    pending: BTreeMap<CallId, Pending>,
    serving: BTreeSet<CallId>,
}

struct Pending {
    sent: Stamp,
    /// A reply, or `Unknown`.
    response: Option<Body>,
    /// The rank is sick, and stalled just now.
    hopeless: bool,
    about: Option<FileKey>,
    arrived: Signal,
}

pub(super) fn silence(rank: RankId) -> Error {
    Error::new(Errno::HOSTUNREACH, format!("rank {rank:?} does not answer")).of_kind(Kind::Silence)
}

pub fn unexpected(reply: &Reply) -> Error {
    let kind = std::mem::discriminant(reply);
    Error::new(Errno::PROTO, format!("a rank gave the wrong kind of reply ({kind:?})"))
}

impl Peers {
    pub fn new(
        (me, &Settings { deadline, tree, .. }): (RankId, &Settings),
        (runtime, disk, stage, report): (Runtime, Operations, Rc<Stage>, Report),
        incoming: mpsc::UnboundedSender<Incoming>,
    ) -> Rc<Self> {
        let (roster, pending, serving) = Default::default();
        let state = Shared::new(State { roster, pace: Pace::new(deadline), pending, serving });
        Rc::new(Self { me, tree, runtime, deadline, disk, stage, report, incoming, state })
    }

    fn peer(&self, rank: RankId) -> Peer {
        self.state.with(|state| state.roster.get(rank))
    }

    fn update<T>(&self, rank: RankId, change: impl FnOnce(&mut Peer) -> T) -> T {
        self.state.with(|state| change(state.roster.entry(rank)))
    }

    fn pending<T>(&self, id: CallId, change: impl FnOnce(&mut Pending) -> T) -> Option<T> {
        self.state.with(|state| state.pending.get_mut(&id).map(change))
    }

    fn send(&self, (to, call): CallId, body: Body) {
        self.runtime.act(Action::Send { to, message: Message::new(call, body) });
    }

    /// Hands a request to the role that serves it here.
    pub(super) async fn serve(
        &self,
        from: RankId,
        relay: Option<RankId>,
        request: Request,
    ) -> Result<Reply> {
        let (reply, replied) = oneshot::channel();
        let _ = self.incoming.unbounded_send(Incoming { from, relay, request, reply });
        replied.await.expect("every request is answered")
    }

    /// Fails at once if `to` is suspected. A rank may call itself.
    pub async fn call(self: &Rc<Self>, to: RankId, request: Request) -> Result<Reply> {
        self.call_with(to, request, Wait::Full).await
    }

    pub async fn call_with(
        self: &Rc<Self>,
        to: RankId,
        request: Request,
        wait: Wait,
    ) -> Result<Reply> {
        if to == self.me {
            return self.serve(to, None, request).await;
        }
        let about = request.file();
        if !self.is_suspected(to) {
            let id = (to, self.runtime.serial());
            let reply = self.await_reply(id, request, wait).await;
            self.state.with(|state| state.pending.remove(&id));
            if let Some(reply) = reply {
                return reply;
            }
            if wait == Wait::Brief {
                self.tell(to, Request::Ping);
                return Err(silence(to));
            }
        }
        self.suspect(to, about);
        Err(silence(to))
    }

    /// Calls without waiting for the reply.
    pub fn tell(self: &Rc<Self>, to: RankId, request: Request) {
        let peers = self.clone();
        self.runtime.spawn(async move { drop(peers.call(to, request).await) });
    }

    /// None if the rank is silent.
    async fn await_reply(
        self: &Rc<Self>,
        id @ (to, _): CallId,
        request: Request,
        wait: Wait,
    ) -> Option<Result<Reply>> {
        let (arrived, sent, about) = (Signal::default(), self.runtime.now(), request.file());
        let pending =
            Pending { sent, response: None, hopeless: false, about, arrived: arrived.clone() };
        self.state.with(|state| state.pending.insert(id, pending));
        self.send(id, Body::Request(request.clone()));
        let for_owner = matches!(request, Request::Job(..) | Request::Petition(..));
        let patience = if for_owner { OWNER_PATIENCE } else { PATIENCE };
        let (mut polls, mut silent) = (u64::from(patience * POLLS_PER_DEADLINE), 0);
        let mut extensions = 0..MAX_EXTENSIONS;
        while polls > 0 {
            let (responses, gap) = (self.peer(to).responses, self.deadline / POLLS_PER_DEADLINE);
            self.runtime.wait_until(self.runtime.now() + gap, &arrived).await;
            let (peer, news) =
                (self.peer(to), self.pending(id, |it| (it.response.take(), it.hopeless)));
            silent = if peer.responses == responses { silent + 1 } else { 0 };
            let doubted = wait == Wait::Brief || peer.doubted;
            let enough = if doubted { POLLS_IF_DOUBTED } else { POLLS_PER_DEADLINE };
            match news? {
                (Some(Body::Reply { reply, .. }), _) => return Some(reply),
                (_, true) => {
                    let message = format!("the backing does not answer rank {to:?}");
                    return Some(Err(Error::new(Errno::IO, message).of_kind(Kind::Silence)));
                }
                (Some(_), _) => self.send(id, Body::Request(request.clone())),
                (None, _) if silent >= enough || peer.suspected => break,
                (None, _) => self.send(id, Body::Poll),
            }
            if silent == 1 {
                self.probe(to);
            }
            polls -= 1;
            let writes = for_owner || matches!(request, Request::Write(..));
            if let Some(key) = about.filter(|_| polls == 0 && writes && extensions.next().is_some())
            {
                let time = BLOCK_TIME * Box::pin(self.blocks_being_written(key)).await.unwrap_or(0);
                polls = time.div_duration_f64(gap) as u64;
            }
        }
        None
    }

    /// An ordered round may take hours to write, and whoever took it over would start again.
    async fn blocks_being_written(&self, key: FileKey) -> Option<u32> {
        let store = self.disk.store();
        let head = store.glance(key).await.ok()?.head().filter(|head| !head.is_finished())?;
        Some(store.read_frame(key, head).await.ok()?.work.appended()?.len() as u32)
    }

    pub fn receive(self: &Rc<Self>, from: RankId, message: Message) {
        let (now, (call, body)) = (self.runtime.now(), message.open());
        let id = (from, call);
        self.state.with(|state| state.roster.heard(from, now));
        if !matches!(body, Body::Request(_) | Body::Poll | Body::Failing(_)) {
            self.update(from, |peer| peer.responses += 1);
        }
        match body {
            Body::Request(request) => {
                if self.state.with(|it| it.serving.len() < MAX_SERVING && it.serving.insert(id)) {
                    self.runtime.spawn(self.clone().answer(id, request));
                }
            }
            Body::Poll if self.state.with(|state| state.serving.contains(&id)) => {
                let overdue = Some(self.runtime.overdue(now)).filter(|it| *it > self.deadline / 32);
                self.send(id, overdue.map_or(Body::Working, Body::Stalled));
            }
            Body::Poll => self.send(id, Body::Unknown),
            Body::Working => {}
            Body::Stalled(overdue) => self.take_stall(id, overdue),
            Body::Failing(error) => {
                self.mark_sick(from, self.pending(id, |it| it.about).flatten(), &error)
            }
            Body::Reply { .. } | Body::Unknown => self.state.with(|state| {
                let waiting = |it: &&mut Pending| !matches!(it.response, Some(Body::Reply { .. }));
                let Some(pending) = state.pending.get_mut(&id).filter(waiting) else { return };
                if let Body::Reply { stamp, .. } = body {
                    let sample = Estimate::measure(pending.sent, stamp, now);
                    let clock = &mut state.roster.entry(from).clock;
                    *clock = Some(clock.map_or(sample, |clock| clock.refined(sample)));
                }
                pending.response = Some(body);
                pending.arrived.raise();
            }),
        }
    }

    async fn answer(self: Rc<Self>, id @ (from, call): CallId, request: Request) {
        let reply = self.serve(from, None, request).await;
        self.state.with(|state| state.serving.remove(&id));
        if let Err(error) = &reply {
            self.confess(from, call, error);
        }
        self.send(id, Body::Reply { stamp: self.runtime.now(), reply });
    }

    /// If it is the backing that has failed this rank, tells one that was waiting for it.
    pub fn confess(&self, to: RankId, call: u64, error: &Error) {
        if error.kind() == Kind::Fault {
            self.report.error(error);
            self.send((to, call), Body::Failing(error.clone()));
        }
    }

    /// A rank is sick once one operation is overdue by a deadline, or several for most of one. One that
    /// is only busy is stalled at few polls.
    fn take_stall(self: &Rc<Self>, id @ (rank, _): CallId, overdue: Duration) {
        let (now, large, peers) = (self.runtime.now(), self.disk.last_large(), self.clone());
        if self.state.with(|state| state.pace.begin(now)) {
            self.runtime.spawn(async move {
                peers.stage.probe().await;
                peers.state.with(|state| state.pace.end(peers.runtime.now()));
            });
        }
        if !self.state.with(|state| state.pace.outpaces(overdue, large, now)) {
            return;
        }
        let stalled =
            self.update(rank, |it| it.note_stall(self.deadline / POLLS_PER_DEADLINE, now));
        if stalled >= self.deadline / 2 || overdue >= self.deadline || self.is_sick(rank) {
            let about = self.pending(id, |pending| {
                pending.hopeless = true;
                pending.arrived.raise();
                pending.about
            });
            let symptom = format!("the backing has not answered it for {overdue:.1?}");
            self.mark_sick(rank, about.flatten(), &symptom);
        }
    }

    fn about(&self, key: Option<FileKey>) -> String {
        key.map_or(String::new(), |key| format!(" for {}", self.report.name_of(key)))
    }

    fn mark_sick(&self, rank: RankId, about: Option<FileKey>, symptom: &impl Display) {
        if !self.is_sick(rank) {
            let message = format!("rank {rank:?} is sick{}: {symptom}", self.about(about));
            self.report.note(Incident::Sickness, message);
        }
        let until = self.runtime.now() + self.deadline * CONVALESCENCE;
        self.update(rank, |peer| peer.sick_until = Some(until));
    }

    pub fn is_suspected(&self, rank: RankId) -> bool {
        self.peer(rank).suspected
    }

    pub fn is_sick(&self, rank: RankId) -> bool {
        self.peer(rank).sick_until > Some(self.runtime.now())
    }

    /// Whether a rank can be given work on the backing.
    pub fn is_fit(&self, rank: RankId) -> bool {
        !self.is_suspected(rank) && !self.is_sick(rank)
    }

    pub(super) fn is_in_doubt(&self, rank: RankId) -> bool {
        self.peer(rank).suspected || self.peer(rank).doubted
    }

    pub fn has_departed(&self, rank: RankId) -> bool {
        self.peer(rank).departed
    }

    pub fn doubt(&self, rank: RankId) {
        self.update(rank, |peer| peer.doubted = true);
    }

    pub fn suspect(self: &Rc<Self>, rank: RankId, about: Option<FileKey>) {
        if rank == self.me {
            return;
        }
        if !self.update(rank, |peer| std::mem::replace(&mut peer.suspected, true)) {
            let about = self.about(about);
            let message = format!("rank {rank:?} does not answer{about}; going on without it");
            self.report.note(Incident::Suspicion, message);
        }
        if !self.has_departed(rank) {
            self.probe(rank);
        }
    }

    /// Looks for a silent rank's card and pings it, ever less often.
    fn probe(self: &Rc<Self>, rank: RankId) {
        if self.update(rank, |peer| std::mem::replace(&mut peer.probing, true)) {
            return;
        }
        let peers = self.clone();
        self.runtime.spawn(async move {
            loop {
                peers.check_card(rank).await;
                let Peer { suspected: true, departed: false, probe_gap, .. } = peers.peer(rank)
                else {
                    break;
                };
                peers.send((rank, peers.runtime.serial()), Body::Request(Request::Ping));
                let gap = (probe_gap * 2).clamp(Duration::from_millis(250), MAX_PROBE_GAP);
                peers.update(rank, |peer| peer.probe_gap = gap);
                peers.runtime.sleep(gap).await;
                if gap == MAX_PROBE_GAP || !peers.is_suspected(rank) {
                    break;
                }
            }
            peers.update(rank, |peer| peer.probing = false);
        });
    }

    pub async fn check_card(&self, rank: RankId) {
        let heard = self.peer(rank).heard;
        let gone = matches!(self.disk.store().stat(&Name::card(rank)).await, Ok(Known::No(_)));
        if gone && self.peer(rank).heard == heard {
            self.update(rank, |peer| (peer.departed, peer.suspected) = (true, true));
        }
    }

    pub fn clock(&self, rank: RankId) -> Option<Estimate> {
        if rank == self.me {
            return Some(Estimate::default());
        }
        Some(self.peer(rank).clock?.aged(self.runtime.now()))
    }

    /// A rank's clock, measured afresh if need be. None if the rank does not answer.
    pub async fn calibrate(self: &Rc<Self>, rank: RankId, wait: Wait) -> Option<Estimate> {
        let good = || self.clock(rank).is_some_and(|clock| clock.error() <= GOOD_CLOCK);
        let (started, last) = (self.runtime.now(), self.peer(rank).calibrated);
        if !good() && last.is_none_or(|at| started.since(at) >= CALIBRATION_GAP) {
            for ping in 0..CALIBRATION_PINGS {
                self.call_with(rank, Request::Ping, wait).await.ok()?;
                // One slow ping may only mean that the rank was suspended.
                if good() || (ping > 0 && self.runtime.now().since(started) > CALIBRATION_GAP) {
                    break;
                }
            }
            self.update(rank, |peer| peer.calibrated = Some(self.runtime.now()));
        }
        self.clock(rank)
    }

    /// Stamps that came through `relay` were converted with this error, which the status must show.
    pub fn note_relayed_error(&self, relay: RankId, error: Duration) {
        self.update(relay, |peer| peer.note_relayed_error(error, self.runtime.now()));
    }

    pub fn status(&self, now: Stamp) -> Vec<PeerStatus> {
        self.state.with(|state| state.roster.status(self.me, self.runtime.now(), now))
    }
}
