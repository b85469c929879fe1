//! Kills, suspensions, sickness, partitions, a full backing and a crash of its server; and the end of
//! them all.

use plaitfs_engine::backing::Op;

use crate::daemon::Sim;
use crate::scenario::{Climate, Rates};
use crate::sickness::Symptom;
use crate::world::{SECOND, Time, World, trace};

/// Writes to a main file are few among all steps, and the most dangerous place to be stopped.
const WRITE_BIAS: f64 = 12.0;

impl World {
    pub fn strike_between_events(&mut self, node: usize) {
        self.strike(node, 0.3);
    }

    /// Between resolving the operation's names and its landing.
    pub fn strike_during(&mut self, node: usize, op: &Op) {
        let changes_main_file = match op {
            Op::Write { name, .. } | Op::Append { name, .. } | Op::SetLen { name, .. } => {
                name.as_str().contains("/pin.")
            }
            Op::Replace { .. } => true,
            _ => false,
        };
        let bias = if changes_main_file { WRITE_BIAS } else { 0.5 };
        if self.chance(self.rates.crash * bias) {
            self.crash();
        } else if self.chance(self.rates.sicken * bias) {
            let (symptom, span) = (Symptom::draw(&mut self.rng, op), self.lapse());
            trace!(self, "node {node} is SICK for {span} ns: {symptom:?}");
            self.nodes[node].sickness = Some((symptom, self.now + span));
            self.choose_victim(node);
        } else {
            self.strike(node, bias);
        }
    }

    fn strike(&mut self, node: usize, bias: f64) {
        if self.chance(self.rates.kill * bias) {
            self.kill(node);
        } else if self.chance(self.rates.suspend * bias) {
            let span = self.lapse();
            trace!(self, "node {node} is SUSPENDED for {span} ns");
            self.nodes[node].suspended_until = self.now + span;
        } else {
            return;
        }
        self.choose_victim(node);
    }

    /// How long a node is out of order.
    fn lapse(&mut self) -> Time {
        match self.scenario.climate {
            Climate::OneLoss => 12 * SECOND,
            _ => self.rng.i64(0..8 * SECOND),
        }
    }

    fn choose_victim(&mut self, node: usize) {
        if self.scenario.climate == Climate::OneLoss {
            self.rates = Rates::default();
            self.ledger.victim = Some(node);
        }
    }

    /// A client that lives makes its unsynced changes again, so those that are lost are of dead ones.
    pub fn crash(&mut self) {
        let share = if self.rng.bool() { 1.0 } else { self.rng.f64() };
        self.crash_losing(share);
    }

    pub fn crash_losing(&mut self, share: f64) {
        let lost = self.server.crash(|| self.rng.f64() < share);
        trace!(self, "the server CRASHES, and loses {lost:?}");
        for (daemon, _) in lost.iter().filter_map(|change| change.author) {
            self.reached.insert("a crash loses a name");
            if self.daemons[daemon].rank.is_some() {
                self.kill(self.daemons[daemon].node);
            }
        }
        self.nodes.iter_mut().for_each(|node| node.client.forget_names());
        self.fail_in_flight();
        self.forget_decisions();
        self.watch();
    }

    pub fn kill(&mut self, node: usize) {
        let Some(daemon) = self.running(node) else { return };
        trace!(self, "node {node} is KILLED");
        self.end(daemon);
        self.ledger.killed(node, self.now);
        self.nodes[node].dead.push(self.daemons[daemon].id);
        if self.chance(self.rates.wipe) {
            trace!(self, "node {node} is WIPED");
            self.nodes[node].segments.clear();
            self.ledger.wiped(node);
        }
    }

    fn turn_weather(&mut self) {
        let nodes = self.nodes.len();
        if self.chance(0.3) {
            self.severed.clear();
        }
        if self.chance(self.rates.partition) {
            let (side, both_ways, whole) = (self.rng.u8(..), self.rng.bool(), self.rng.bool());
            for (from, to) in (0..nodes).flat_map(|from| (0..nodes).map(move |to| (from, to))) {
                let (here, there) = (side >> from & 1, side >> to & 1);
                if (here > there || (both_ways && here < there)) && (whole || self.rng.bool()) {
                    self.severed.insert((from, to));
                }
            }
        }
        self.server.full = self.chance(self.rates.fill);
        if self.chance(self.rates.kill_all) {
            (0..nodes).for_each(|node| self.kill(node));
        }
        trace!(self, "WEATHER severed {:?}, full {}", self.severed, self.server.full);
    }
}

/// Returns when the faults are over, and the last delayed message and suspended rank have come back.
pub async fn weather(sim: &Sim) {
    let scenario = sim.world().scenario.clone();
    sim.world().rates = scenario.rates;
    while sim.now() < scenario.duration {
        let span = sim.world().rng.i64(0..2 * SECOND);
        sim.sleep(span).await;
        sim.world().turn_weather();
    }
    {
        let mut world = sim.world();
        trace!(world, "HEALED");
        (world.rates, world.server.full) = (Rates::default(), false);
        world.severed.clear();
    }
    if scenario.climate != Climate::Calm {
        sim.sleep(13 * SECOND).await;
    }
    sim.with(|world| world.ledger.healed_at = Some(world.now));
}
