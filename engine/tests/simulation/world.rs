//! Virtual time: carries messages, operations and timeouts between ranks, with the faults of the moment.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash};
use std::ops::Range;
use std::sync::Arc;

use futures::channel::oneshot;
use parking_lot::Mutex;
use plaitfs_engine::backing::{Op, Output};
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::journal::Journal;
use plaitfs_engine::protocol::{Action, Event, Message, Outcome, Rank};
use plaitfs_engine::{RankId, Result, Stamp};
use rustix::io::Errno;

use crate::client::{Client, Effect, Resolved};
use crate::decisions::Decisions;
use crate::ledger::Ledger;
use crate::scale::Traffic;
use crate::scenario::{Rates, Scenario};
use crate::server::Server;
use crate::sickness::{ERRORS, Symptom, changes};
use crate::syncs;
use crate::traps::{Trap, When};

/// True time, in nanoseconds. No rank knows it.
pub type Time = i64;
pub const MICRO: Time = 1000;
pub const MILLI: Time = 1000 * MICRO;
pub const SECOND: Time = 1000 * MILLI;

/// The server makes a change durable by itself after this long.
const COMMIT_TIME: Time = 5 * SECOND;

/// Prints a line of the run's history, when one seed is being replayed.
macro_rules! trace {
    ($world:expr, $($text:tt)*) => {
        if $world.scenario.trace {
            println!("{:10.6} {:.700}", $world.now as f64 / 1e9, format!($($text)*));
        }
    };
}
pub(crate) use trace;

pub struct Node {
    /// What its clock read at time zero.
    pub boot: i64,
    pub client: Client,
    /// Its latest incarnation.
    pub daemon: Option<usize>,
    /// The incarnations whose journal it has, and whose cards it must remove.
    pub dead: Vec<RankId>,
    pub segments: Vec<(u32, Vec<u8>)>,
    pub suspended_until: Time,
    /// With the time at which it ends.
    pub sickness: Option<(Symptom, Time)>,
}

pub struct Daemon {
    pub id: RankId,
    pub node: usize,
    /// None once it has ended.
    pub rank: Option<Rank>,
    pub journal: Arc<Journal>,
    pub traffic: Traffic,
    pub commands: BTreeMap<u64, oneshot::Sender<Result<Outcome>>>,
    /// Those that users make themselves, not through the rank.
    pub operations: BTreeMap<u64, oneshot::Sender<Result<Output>>>,
    /// The parts of its stage log that each unfinished operation changes.
    pub staging: BTreeMap<u64, Vec<Range<u64>>>,
    /// The files whose lock the kernel holds, for a call that it has split.
    pub writing: BTreeSet<usize>,
    /// A copy that failed, and could land at any time.
    pub astray: Option<(Op, Resolved)>,
    pub timeout: Option<Time>,
    pub stopped_cleanly: bool,
}

impl Daemon {
    /// Operations land in any order, so no two that are under way may change the same staged bytes.
    fn begin(&mut self, id: u64, op: &Op) {
        let ranges: Vec<_> = match op {
            Op::Write { name, extents, .. } if *name == Name::stage(self.id) => {
                extents.iter().map(|(at, bytes)| *at..at + bytes.len() as u64).collect()
            }
            Op::Trim { name, len } if *name == Name::stage(self.id) => {
                std::iter::once(*len..u64::MAX).collect()
            }
            _ => return,
        };
        for busy in self.staging.values().flatten() {
            let clear = |range: &Range<u64>| range.end <= busy.start || busy.end <= range.start;
            assert!(ranges.iter().all(clear), "staged bytes {busy:?} are reused under a write");
        }
        self.staging.insert(id, ranges);
    }
}

/// Something that is due to happen to a daemon.
pub enum Step {
    Event(Event),
    Resolve(u64, Op),
    Land(u64, Op, Resolved),
    Wake(oneshot::Sender<()>),
    Crash,
}

pub struct World {
    pub scenario: Scenario,
    pub now: Time,
    pub rng: fastrand::Rng,
    pub rates: Rates,
    /// From which node to which nothing gets through.
    pub severed: BTreeSet<(usize, usize)>,
    pub nodes: Vec<Node>,
    pub daemons: Vec<Daemon>,
    /// The daemons whose journals have called their wakers.
    pub woken: Arc<Mutex<BTreeSet<usize>>>,
    pub server: Server,
    pub ledger: Ledger,
    pub decisions: Decisions,
    pub traps: Vec<Trap>,
    /// The rare things that have happened, and the kinds of sync.
    pub reached: BTreeSet<&'static str>,
    pub syncs: BTreeSet<String>,
    /// Of all that has happened.
    pub digest: DefaultHasher,
    queue: BTreeMap<(Time, u64), (Option<usize>, Step)>,
    serial: u64,
    has_skipped: bool,
}

impl World {
    pub fn new(scenario: Scenario, mut rng: fastrand::Rng) -> Self {
        let node = |_| Node {
            boot: rng.i64(0..10 * 3600 * SECOND),
            client: Client::new(scenario.through),
            daemon: None,
            dead: Vec::new(),
            segments: Vec::new(),
            suspended_until: 0,
            sickness: None,
        };
        Self {
            nodes: (0..scenario.nodes).map(node).collect(),
            scenario,
            now: 0,
            rng,
            rates: Rates::default(),
            severed: BTreeSet::new(),
            daemons: Vec::new(),
            woken: Arc::default(),
            server: Server::new(),
            ledger: Ledger::default(),
            decisions: Decisions::default(),
            traps: Vec::new(),
            reached: BTreeSet::new(),
            syncs: BTreeSet::new(),
            digest: DefaultHasher::new(),
            queue: BTreeMap::new(),
            serial: 0,
            has_skipped: false,
        }
    }

    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.f64() < probability
    }

    /// A span of up to `limit`, as likely to be a hundredth of it as a tenth.
    pub fn span(&mut self, limit: Time) -> Time {
        let limit = limit >> self.rng.u32(0..8);
        self.rng.i64(0..=limit)
    }

    pub fn stamp(&self, node: usize) -> Stamp {
        Stamp(self.nodes[node].boot + self.now)
    }

    pub fn schedule(&mut self, delay: Time, daemon: Option<usize>, step: Step) {
        let key = (self.now + delay, self.serial());
        self.queue.insert(key, (daemon, step));
    }

    pub fn step(&mut self) {
        let woken = std::mem::take(&mut *self.woken.lock());
        for daemon in woken {
            self.schedule(10 * MICRO, Some(daemon), Step::Event(Event::Journal));
        }
        let ((due, _), (daemon, step)) = self.queue.pop_first().expect("everything is stuck");
        self.now = due;
        (due, daemon).hash(&mut self.digest);
        let Some(daemon) = daemon else {
            return match step {
                Step::Wake(sleeper) => sleeper.send(()).unwrap_or(()),
                _ => self.crash(),
            };
        };
        let node = self.daemons[daemon].node;
        if self.daemons[daemon].rank.is_none() {
            // What a killed process had sent to the server is carried out before its node is back.
            if let Step::Land(id, op, resolved) = step
                && self.nodes[node].daemon == Some(daemon)
            {
                self.land(daemon, id, &op, resolved);
            }
            return;
        }
        let on_backing = matches!(
            step,
            Step::Resolve(..) | Step::Land(..) | Step::Event(Event::Performed { .. })
        );
        let sickness = self.nodes[node].sickness.filter(|(_, until)| due < *until);
        let stopped_until = match sickness {
            Some((Symptom::Hangs, until)) if on_backing => until,
            _ => self.nodes[node].suspended_until,
        };
        if stopped_until > due {
            let delay = stopped_until - due + self.span(MILLI);
            return self.schedule(delay, Some(daemon), step);
        }
        match step {
            Step::Event(Event::Performed { id, result })
                if self.daemons[daemon].operations.contains_key(&id) =>
            {
                let _ = self.daemons[daemon].operations.remove(&id).unwrap().send(result);
            }
            Step::Event(event) => self.deliver(daemon, event),
            Step::Wake(sleeper) => sleeper.send(()).unwrap_or(()),
            Step::Land(id, op, resolved) => self.land(daemon, id, &op, resolved),
            Step::Resolve(id, op) => {
                self.resolve(daemon, id, op, sickness.map(|(symptom, _)| symptom))
            }
            Step::Crash => unreachable!("it is for no daemon"),
        }
    }

    fn resolve(&mut self, daemon: usize, id: u64, op: Op, symptom: Option<Symptom>) {
        let (node, now) = (self.daemons[daemon].node, self.now);
        let resolved = match symptom.and_then(|symptom| symptom.error(&op)) {
            Some(errno) => Err(errno),
            None => self.as_author(daemon, |client, server, _| client.resolve(server, &op, now)),
        };
        let resolved = match resolved {
            Ok(resolved) => resolved,
            Err(errno) => return self.complete(daemon, id, &op, Err(errno)),
        };
        let crawl = match symptom {
            Some(Symptom::Crawls(span)) => span,
            Some(Symptom::Starves(span)) => span * op.size().min(1000) as Time,
            _ => 0,
        };
        let delay = crawl + self.delay(self.scenario.disk_latency, self.rates.slow_op);
        let landing = Step::Land(id, op.clone(), resolved);
        if let Some(step) = self.pass_traps(daemon, When::Before, &op, landing) {
            self.schedule(delay, Some(daemon), step);
        }
        self.strike_during(node, &op);
    }

    /// Where the server never crashes, every change is durable at once.
    fn as_author<T>(
        &mut self,
        daemon: usize,
        act: impl FnOnce(&mut Client, &mut Server, &mut fastrand::Rng) -> T,
    ) -> T {
        let now = self.now;
        self.server
            .unsynced
            .sync(|change| change.author.is_some_and(|(_, at)| at + COMMIT_TIME < now));
        self.server.author = (self.scenario.rates.crash > 0.0).then_some((daemon, now));
        let client = &mut self.nodes[self.daemons[daemon].node].client;
        let outcome = act(client, &mut self.server, &mut self.rng);
        self.server.author = None;
        outcome
    }

    /// Operations that were on their way to a server that has crashed.
    pub fn fail_in_flight(&mut self) {
        let lands = |_: &_, (_, step): &mut (_, Step)| matches!(step, Step::Land(..));
        for (_, queued) in self.queue.extract_if(.., lands).collect::<Vec<_>>() {
            if let (Some(daemon), Step::Land(id, op, _)) = queued {
                self.complete(daemon, id, &op, Err(Errno::IO));
            }
        }
    }

    fn delay(&mut self, usual: Time, slow: f64) -> Time {
        if self.chance(slow) { self.span(6 * SECOND) } else { self.rng.i64(usual / 8..=usual) }
    }

    fn deliver(&mut self, daemon: usize, event: Event) {
        let Daemon { id, node, timeout, .. } = self.daemons[daemon];
        match &event {
            Event::Timeout if timeout != Some(self.now) && timeout > Some(self.now) => return,
            Event::Timeout => self.daemons[daemon].timeout = None,
            Event::Message { from, message } => trace!(self, "{id:?} <- {from:?} {message:?}"),
            Event::Command { id: number, command } => trace!(self, "{id:?} #{number} {command:?}"),
            _ => {}
        }
        let now = self.stamp(node);
        let mut rank = self.daemons[daemon].rank.take().unwrap();
        rank.handle(now, event);
        while let Some(action) = rank.poll_action() {
            match action {
                Action::Send { to, message } => self.send(daemon, to, message),
                Action::Perform { id, op } => {
                    self.daemons[daemon].begin(id, &op);
                    let traffic = &mut self.daemons[daemon].traffic;
                    traffic.operations += 1;
                    if let Op::Write { .. } | Op::Append { .. } = &op {
                        traffic.written += op.size();
                    }
                    if matches!(op, Op::Rename { .. }) {
                        self.ledger.note_clocks(&rank.status(now));
                    }
                    let delay = self.delay(self.scenario.disk_latency / 4, 0.0);
                    self.schedule(delay, Some(daemon), Step::Resolve(id, op));
                }
                Action::Finished { id: number, result } => {
                    trace!(self, "{id:?} #{number} gives {result:?}");
                    let caller = self.daemons[daemon].commands.remove(&number);
                    let _ = caller.expect("a command finishes once").send(result);
                }
            }
        }
        if let Some(delay) = rank.poll_timeout().map(|due| (due.0 - now.0).max(0))
            && self.daemons[daemon].timeout.is_none_or(|set| self.now + delay < set)
        {
            self.daemons[daemon].timeout = Some(self.now + delay);
            self.schedule(delay, Some(daemon), Step::Event(Event::Timeout));
        }
        self.daemons[daemon].rank = Some(rank);
        self.strike_between_events(node);
    }

    fn send(&mut self, from: usize, to: RankId, message: Message) {
        let to = to.0 as u32 as usize;
        let encoded = postcard::to_stdvec(&message).unwrap();
        let message: Message = postcard::from_bytes(&encoded).unwrap();
        for end in [from, to] {
            self.daemons[end].traffic.messages += 1;
            self.daemons[end].traffic.bytes += encoded.len() as u64;
        }
        let link = (self.daemons[from].node, self.daemons[to].node);
        if self.severed.contains(&link) || self.chance(self.rates.lose) {
            return;
        }
        for _ in 0..=u8::from(self.chance(self.rates.double)) {
            let event = Event::Message { from: self.daemons[from].id, message: message.clone() };
            let delay = self.delay(self.scenario.net_latency, self.rates.slow_message);
            self.schedule(delay, Some(to), Step::Event(event));
        }
    }

    fn land(&mut self, daemon: usize, id: u64, op: &Op, resolved: Resolved) {
        let copies = self.scenario.copies && self.check_sources(op);
        let fault = self.chance(self.rates.fail_op).then(|| self.rng.u8(0..3));
        if copies && fault == Some(0) && self.daemons[daemon].astray.is_none() {
            self.daemons[daemon].astray = Some((op.clone(), resolved));
            return self.complete(daemon, id, op, Ok(Output::Astray));
        }
        let errno = ERRORS[self.rng.usize(..ERRORS.len())];
        if fault == Some(0) {
            return self.complete(daemon, id, op, Err(errno));
        }
        let skipped = self.scenario.rates.crash > 0.0 && self.skips_sync(op);
        let (effect, now) =
            (Effect { torn: fault == Some(1), synced: fault.is_none() && !skipped }, self.now);
        let mut result = self.as_author(daemon, |client, server, rng| {
            client.land(server, (op, resolved), now, (rng, effect))
        });
        if result.is_ok() {
            self.note_decision(daemon, op);
        }
        if fault.is_some() && result.is_ok() {
            // A request whose reply was lost is sent again, and then fails on its own work.
            result = Err(match op {
                _ if fault == Some(1) => errno,
                Op::Rename { .. } | Op::Unlink(_) | Op::RemoveDir(_) => Errno::NOENT,
                Op::Link { .. } | Op::Pin { .. } | Op::MakeDir(_) => Errno::EXIST,
                _ => errno,
            });
        }
        self.complete(daemon, id, op, result);
        if changes(op) {
            self.land_astray(daemon);
            self.watch();
        }
        // The next sync in the same directory would make up for one that was left out.
        if matches!(op, Op::Rename { .. })
            && std::mem::take(&mut self.has_skipped)
            && self.chance(0.3)
        {
            self.crash_losing(0.5);
        }
    }

    /// Checks a copy that has gone astray, and now and then carries it out.
    fn land_astray(&mut self, daemon: usize) {
        let Some((copy, resolved)) = self.daemons[daemon].astray.clone() else { return };
        self.check_sources(&copy);
        if self.chance(0.02) {
            let (effect, now) = (Effect { torn: false, synced: true }, self.now);
            self.reached.insert("a failed copy lands");
            let _ = self.as_author(daemon, |client, server, rng| {
                client.land(server, (&copy, resolved), now, (rng, effect))
            });
        }
    }

    /// A copy takes whatever the stage log has by the time that it lands. Says whether `op` is one.
    fn check_sources(&self, op: &Op) -> bool {
        let Op::Append { extents, staged: Some((log, places)), .. } = op else { return false };
        let Ok(log) = self.server.find(log) else { return false };
        for ((_, bytes), at) in extents.iter().zip(places).filter_map(|(it, at)| Some((it, (*at)?)))
        {
            let found = self.server.inodes[log].read(at as usize, bytes.len());
            assert!(found == &bytes[..], "a copy has taken other bytes from the stage log");
        }
        places.iter().any(Option::is_some)
    }

    /// A sync that is left out is often followed by a crash, which may show it.
    fn skips_sync(&mut self, op: &Op) -> bool {
        let Some(kind) = syncs::kind(op) else { return false };
        let skips = self.scenario.skipped_sync.as_ref() == Some(&kind);
        self.syncs.insert(kind);
        self.has_skipped |= skips && self.rates.crash > 0.0;
        if skips && self.rates.crash > 0.0 && self.chance(0.3) {
            let delay = self.span(SECOND);
            self.schedule(delay, None, Step::Crash);
        }
        skips
    }

    pub fn watch(&mut self) {
        self.ledger.watch(&self.server, self.now, self.scenario.rates.crash > 0.0);
    }

    fn complete(&mut self, daemon: usize, id: u64, op: &Op, result: Result<Output, Errno>) {
        self.daemons[daemon].staging.remove(&id);
        let rank = self.daemons[daemon].id;
        trace!(self, "{rank:?} {}", describe(op, &result));
        let result =
            result.map_err(|errno| plaitfs_engine::Error::new(errno, format!("{op}: {errno}")));
        let delay = self.delay(self.scenario.disk_latency / 4, 0.0);
        let performed = Step::Event(Event::Performed { id, result });
        if let Some(step) = self.pass_traps(daemon, When::After, op, performed) {
            self.schedule(delay, Some(daemon), step);
        }
    }
}

fn describe(op: &Op, result: &Result<Output, Errno>) -> String {
    let detail = match op {
        Op::Rename { to, .. } => format!(" to {to}"),
        Op::SetLen { len, .. } => format!(" to {len}"),
        Op::Write { extents, .. } | Op::Append { extents, .. } => {
            extents.iter().map(|(offset, bytes)| format!(" {offset}+{}", bytes.len())).collect()
        }
        _ => String::new(),
    };
    match result {
        Ok(Output::Done | Output::Bytes(_)) => format!("{op}{detail}"),
        Ok(output) => format!("{op}: {output:?}"),
        Err(errno) => format!("{op}{detail} FAILS: {errno}"),
    }
}
