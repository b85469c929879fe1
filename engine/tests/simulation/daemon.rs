//! A daemon's life, from its card to its shutdown, and the handles through which tasks use the world.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures::channel::oneshot::{self, Canceled};
use futures::executor::LocalSpawner;
use futures::future::RemoteHandle;
use futures::task::LocalSpawnExt;
use plaitfs_engine::format::layout::PEERS;
use plaitfs_engine::journal::{HeapStorage, Host, Journal, Memory};
use plaitfs_engine::protocol::{Command, Event, Incident, Outcome, Rank, Status};
use plaitfs_engine::{RankId, Stamp};

use crate::scenario::Climate;
use crate::world::{Daemon, MICRO, MILLI, SECOND, Step, Time, World, trace};

/// Once the faults are over, no command may take longer than this, whenever it began.
const SETTLING: Time = 15 * SECOND;

/// Fails if the daemon has ended, which ends the task too.
pub type Alive<T = ()> = Result<T, Canceled>;

#[derive(Clone)]
pub struct Sim {
    pub shared: Rc<RefCell<World>>,
    pub spawner: LocalSpawner,
}

impl Sim {
    pub fn world(&self) -> RefMut<'_, World> {
        self.shared.borrow_mut()
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        change(&mut self.world())
    }

    pub fn now(&self) -> Time {
        self.world().now
    }

    pub fn spawn<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> RemoteHandle<T> {
        self.spawner.spawn_local_with_handle(task).unwrap()
    }

    pub async fn sleep(&self, span: Time) {
        let (sleeper, woken) = oneshot::channel();
        self.world().schedule(span, None, Step::Wake(sleeper));
        woken.await.unwrap();
    }
}

impl World {
    pub fn running(&self, node: usize) -> Option<usize> {
        self.nodes[node].daemon.filter(|daemon| self.daemons[*daemon].rank.is_some())
    }

    fn launch(&mut self, node: usize) -> usize {
        // The leading digits, which traces show, are the node and the incarnation. The last are the incarnation too.
        let number = self.daemons.len();
        let id =
            RankId((node as u128 % 6 + 10) << 124 | (number as u128 % 256) << 116 | number as u128);
        trace!(self, "node {node} STARTS as {id:?}");
        self.server.create((self.server.top(PEERS), &id.to_string())).unwrap();
        let wall_offset = self.rng.i64(-3600 * SECOND..3600 * SECOND) * i64::from(node == 0);
        let host = Host { name: format!("node{node}"), boot: String::new(), wall_offset };
        let segments = std::mem::take(&mut self.nodes[node].segments).into_iter();
        let segments =
            segments.map(|(number, bytes)| (number, Box::new(bytes) as Memory)).collect();
        let (geometry, rank) = (self.scenario.geometry, (id, host, self.stamp(node)));
        let (journal, damage) =
            Journal::open(Box::new(HeapStorage), geometry, segments, rank).unwrap();
        assert_eq!(damage, [], "a kill damaged the journal");
        let (journal, woken) = (Arc::new(journal), self.woken.clone());
        journal.set_waker(move || _ = woken.lock().insert(number));
        let rank = Rank::new(id, self.scenario.settings.clone(), journal.clone(), self.rng.u64(..));
        self.daemons.push(Daemon {
            id,
            node,
            rank: Some(rank),
            journal,
            traffic: Default::default(),
            commands: BTreeMap::new(),
            operations: BTreeMap::new(),
            staging: BTreeMap::new(),
            writing: Default::default(),
            astray: None,
            timeout: None,
            stopped_cleanly: false,
        });
        (self.nodes[node].daemon, self.nodes[node].suspended_until) = (Some(number), 0);
        self.ledger.restarted(node, self.now);
        number
    }

    pub fn end(&mut self, daemon: usize) {
        let Daemon { node, rank, journal, commands, operations, .. } = &mut self.daemons[daemon];
        self.nodes[*node].segments = journal.copy_segments();
        let incidents = rank.take().unwrap().status(Stamp::MIN).incidents;
        self.reached.extend(incidents.into_keys().map(Incident::name));
        commands.clear();
        operations.clear();
    }

    fn remove_card(&mut self, rank: RankId) {
        trace!(self, "the card of {rank:?} is removed");
        self.server.remove((self.server.top(PEERS), &rank.to_string())).unwrap();
    }
}

/// One incarnation, as the processes on its node see it.
#[derive(Clone)]
pub struct Mount {
    pub sim: Sim,
    pub node: usize,
    pub daemon: usize,
}

impl Mount {
    pub fn launch(sim: &Sim, node: usize) -> Self {
        Self { sim: sim.clone(), node, daemon: sim.world().launch(node) }
    }

    /// Returns when the mount serves requests, with the task that merges what its journal held.
    pub async fn start(&self) -> Alive<RemoteHandle<Alive>> {
        let dead = self.sim.world().nodes[self.node].dead.clone();
        self.insist(Command::Start { dead: dead.clone() }).await?;
        let mount = self.clone();
        Ok(self.sim.spawn(async move {
            mount.insist(Command::SyncRecovered).await?;
            let mut world = mount.sim.world();
            dead.into_iter().for_each(|rank| world.remove_card(rank));
            world.nodes[mount.node].dead.clear();
            Ok(())
        }))
    }

    pub async fn stop(&self) -> Alive {
        self.insist(Command::Stop).await?;
        let mut world = self.sim.world();
        assert_eq!(self.journal_of(&world).usage().used_bytes, 0, "a stop left records behind");
        let id = world.daemons[self.daemon].id;
        world.end(self.daemon);
        world.remove_card(id);
        world.daemons[self.daemon].stopped_cleanly = true;
        Ok(())
    }

    fn journal_of(&self, world: &World) -> Arc<Journal> {
        world.daemons[self.daemon].journal.clone()
    }

    pub fn journal(&self) -> Arc<Journal> {
        self.journal_of(&self.sim.world())
    }

    pub fn status(&self) -> Status {
        let now = self.stamp();
        self.sim.world().daemons[self.daemon].rank.as_ref().expect("it is running").status(now)
    }

    pub fn stamp(&self) -> Stamp {
        self.sim.world().stamp(self.node)
    }

    /// Lasts longer if the node is suspended.
    pub async fn sleep(&self, span: Time) -> Alive {
        let (sleeper, woken) = oneshot::channel();
        self.sim.world().schedule(span, Some(self.daemon), Step::Wake(sleeper));
        woken.await
    }

    /// Sleeps for a random time of up to `limit`.
    pub async fn dawdle(&self, limit: Time) -> Alive {
        self.sleep(self.sim.with(|world| world.span(limit))).await
    }

    pub async fn attempt(&self, command: Command) -> Alive<plaitfs_engine::Result<Outcome>> {
        let (caller, result) = oneshot::channel();
        self.sleep(0).await?;
        let (started, waits_for_tasks) = (self.sim.now(), matches!(command, Command::Part(..)));
        self.sim.with(|world| {
            let id = world.serial();
            world.daemons[self.daemon].commands.insert(id, caller);
            world.schedule(MICRO, Some(self.daemon), Step::Event(Event::Command { id, command }));
        });
        let result = result.await?;
        let healed_at = self.sim.world().ledger.healed_at.filter(|_| !waits_for_tasks);
        let taken = healed_at.map_or(0, |healed_at| self.sim.now() - healed_at.max(started));
        assert!(taken < SETTLING, "a command took {} s after the faults were over", taken / SECOND);
        self.sleep(MICRO).await.map(|()| result)
    }

    /// Whether no fault has struck this node, or any but one other.
    pub fn is_shielded(&self) -> bool {
        let world = self.sim.world();
        world.scenario.climate != Climate::Stormy && world.ledger.victim != Some(self.node)
    }

    /// Gives None if the command failed, which only a fault may make it do.
    pub async fn command(&self, command: Command) -> Alive<Option<Outcome>> {
        let (started, is_sync) = (self.sim.now(), matches!(command, Command::Sync(_)));
        let needs_every_record = matches!(
            command,
            Command::Ask(..) | Command::Edit(..) | Command::Measure(..) | Command::Unlinked(_)
        );
        let result = self.attempt(command).await?;
        let (shielded, world) = (self.is_shielded(), self.sim.world());
        let recovered = world.ledger.recovered_at.is_some_and(|at| at <= started);
        if (shielded || recovered) && is_sync {
            assert!(world.now - started < 5 * SECOND, "a sync on node {} took over 5 s", self.node);
        }
        if let Err(error) = &result {
            let moved = error.to_string().contains("moved to a fresh inode");
            // Such a call must fail while a sick rank keeps some back.
            let victim = world.ledger.victim.and_then(|node| world.nodes[node].daemon);
            let withheld =
                victim.filter(|_| needs_every_record && !recovered).is_some_and(|daemon| {
                    error
                        .to_string()
                        .contains(&format!("{:?} has records", world.daemons[daemon].id))
                });
            let excused = moved || withheld || !(shielded || recovered);
            assert!(excused, "a command failed without cause: {error}");
        }
        Ok(result.ok())
    }

    pub async fn insist(&self, command: Command) -> Alive {
        while self.command(command.clone()).await?.is_none() {
            self.sleep(500 * MILLI).await?;
        }
        Ok(())
    }
}
