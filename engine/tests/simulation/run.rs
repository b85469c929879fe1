//! One run: users work through the faults; then all is healed, recovered, stopped and audited.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use futures::FutureExt;
use futures::executor::LocalPool;
use futures::future::{join, join_all};
use plaitfs_engine::protocol::Command;

use crate::daemon::{Alive, Mount, Sim};
use crate::faults::weather;
use crate::scenario::{Climate, Scenario};
use crate::sharing::{share, share_at_last};
use crate::user::{Open, work};
use crate::world::{MILLI, SECOND, Time, World};

/// A run that has not ended by then is stuck.
const TIME_LIMIT: Time = 200 * SECOND;
const STEPS_PER_NODE: usize = 500_000;

/// Long enough for every rank that was given up on to have been pinged again.
const REACQUAINTANCE: Time = 20 * SECOND;

#[derive(Debug, PartialEq, Eq)]
pub struct Summary {
    /// Of all that happened.
    pub digest: u64,
    /// The rare paths that were taken.
    pub reached: BTreeSet<&'static str>,
    pub syncs: BTreeSet<String>,
}

/// Panics if a promise is broken.
pub fn run(seed: u64, adjust: impl FnOnce(&mut Scenario)) -> Summary {
    run_story(seed, adjust, story).1
}

pub fn run_story<T: 'static, F: Future<Output = T> + 'static>(
    seed: u64,
    adjust: impl FnOnce(&mut Scenario),
    story: impl FnOnce(Sim) -> F,
) -> (T, Summary) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut scenario = Scenario::draw(&mut rng);
    adjust(&mut scenario);
    if scenario.trace {
        println!("{scenario:?}");
    }
    let mut tasks = LocalPool::new();
    let shared = Rc::new(RefCell::new(World::new(scenario, rng)));
    let sim = Sim { shared, spawner: tasks.spawner() };
    let mut ended = sim.spawn(story(sim.clone()));
    let mut steps = 0..STEPS_PER_NODE * sim.world().nodes.len().max(4);
    let result = loop {
        tasks.run_until_stalled();
        if let Some(result) = (&mut ended).now_or_never() {
            break result;
        }
        let mut world = sim.world();
        assert!(world.now < TIME_LIMIT && steps.next().is_some(), "the system does not recover");
        world.step();
    };
    let world = &mut *sim.world();
    world.ledger.files.iter().for_each(|file| file.shown.hash(&mut world.digest));
    let (reached, syncs) = (std::mem::take(&mut world.reached), std::mem::take(&mut world.syncs));
    (result, Summary { digest: world.digest.finish(), reached, syncs })
}

async fn story(sim: Sim) {
    let scenario = sim.world().scenario.clone();
    let healed = Cell::new(false);
    let nodes = join_all((0..scenario.nodes).map(|node| keep_node(&sim, node, &healed)));
    let (mounts, ()) = join(nodes, weather(&sim).map(|()| healed.set(true))).await;

    if scenario.climate != Climate::Calm {
        sim.sleep(REACQUAINTANCE).await;
        let settled = mounts.iter().all(|mount| mount.journal().usage().backlog_bytes == 0);
        assert!(settled, "records still wait, long after the faults");
    }
    sim.with(|world| world.ledger.recovered_at = Some(world.now));
    if scenario.sharing {
        join_all(mounts.iter().map(share_at_last)).await.into_iter().collect::<Alive>().unwrap();
    }
    let last_jobs = mounts.iter().map(async |mount| {
        let path = mount.node % scenario.files;
        Open::new(mount, path).append_some(10 * MILLI).await?;
        Open::new(mount, path).read().await?;
        mount.dawdle(8 * SECOND).await?;
        mount.stop().await
    });
    join_all(last_jobs).await.into_iter().collect::<Alive>().unwrap();
    if scenario.rates.crash > 0.0 {
        sim.world().crash();
    }
    if scenario.climate != Climate::Calm {
        collect_garbage(&sim).await.unwrap();
    }
    let mut world = sim.world();
    world.audit_taken();
    world.audit_records();
    world.audit_leavings();
    world.audit_rest();
}

/// Mounts a node again whenever it is killed or unmounted. Gives the mount that outlasts the faults.
async fn keep_node(sim: &Sim, node: usize, healed: &Cell<bool>) -> Mount {
    let scenario = sim.world().scenario.clone();
    loop {
        let mount = Mount::launch(sim, node);
        if let Ok(true) = serve(&mount, healed).await {
            return mount;
        }
        let lost = scenario.climate == Climate::OneLoss && sim.world().ledger.victim == Some(node);
        let span = if lost { 12 * SECOND } else { sim.world().span(10 * SECOND) };
        sim.sleep(10 * MILLI + span).await;
    }
}

/// Says whether the mount is still up.
async fn serve(mount: &Mount, healed: &Cell<bool>) -> Alive<bool> {
    let sim = &mount.sim;
    let recovery = mount.start().await?;
    let (until, unmount) = sim.with(|world| {
        let (now, end) = (world.now, world.scenario.duration);
        let unmount = now < end && world.chance(world.scenario.unmount);
        (if unmount { world.rng.i64(now..end) } else { end }, unmount)
    });
    let users = join_all((0..2).map(|_| work(mount.clone(), until)));
    let sharing = sim.world().scenario.sharing;
    let (worked, shared) = join(users, share(mount, if sharing { until } else { 0 })).await;
    worked.into_iter().chain([shared]).collect::<Alive>()?;
    recovery.await?;
    if unmount {
        return mount.stop().await.map(|()| false);
    }
    while !healed.get() {
        mount.sleep(SECOND).await?;
    }
    Ok(true)
}

/// As `plait gc`, which clears what crashes left.
pub async fn collect_garbage(sim: &Sim) -> Alive {
    let mount = Mount::launch(sim, 0);
    mount.start().await?.await?;
    for key in sim.with(|world| world.server.keys()) {
        mount.command(Command::Settle(key)).await?;
    }
    mount.stop().await
}
