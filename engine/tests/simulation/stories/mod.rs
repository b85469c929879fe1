//! Faults that seeds seldom draw, each as a script. A script stops ranks at named operations, so it goes
//! on testing its fault however the protocol's timing changes.

mod deleted_index;
mod edits;
mod late_steps;
mod outsiders;
mod relays;
mod removals;
mod sick;
mod takes;
mod unstaged;
mod withheld;

use futures::future::join_all;
use plaitfs_engine::journal::Source;
use plaitfs_engine::protocol::{Command, Tree};
use plaitfs_engine::{FileKey, StreamId};

use crate::daemon::{Alive, Mount, Sim};
use crate::run::{collect_garbage, run_story};
use crate::scenario::{Climate, Rates, Scenario};
use crate::user::Open;
use crate::world::{MILLI, SECOND};

/// Each story is told with this many draws of the settings and the latencies.
const TELLINGS: u64 = 20;

/// Runs `story` on three ranks with no faults but its own. Then they stop, and all is audited.
fn tell(story: impl AsyncFn(&Sim, &[Mount]) -> Alive + Copy + 'static) {
    tell_with(|_| (), story);
}

fn tell_with(
    vary: fn(&mut Scenario),
    story: impl AsyncFn(&Sim, &[Mount]) -> Alive + Copy + 'static,
) {
    let adjust = |scenario: &mut Scenario| {
        (scenario.climate, scenario.rates, scenario.edit) =
            (Climate::Stormy, Rates::default(), 1.0);
        (scenario.nodes, scenario.settings.tree) = (3, Tree::default());
        scenario.trace = crate::setting("PLAIT_SIM_SEED").is_some();
        vary(scenario);
    };
    let whole = async move |sim: Sim| {
        let mounts: Vec<_> = (0..3).map(|node| Mount::launch(&sim, node)).collect();
        for mount in &mounts {
            mount.start().await?.await?;
        }
        story(&sim, &mounts).await?;
        sim.sleep(20 * SECOND).await;
        let ending = mounts.into_iter().map(async |mut mount| {
            if sim.world().running(mount.node).is_none() {
                mount = Mount::launch(&sim, mount.node);
                mount.start().await?.await?;
            }
            mount.stop().await
        });
        join_all(ending).await.into_iter().collect::<Alive>()?;
        collect_garbage(&sim).await?;
        sim.world().audit_records();
        sim.world().audit_rest();
        Alive::Ok(())
    };
    for seed in crate::setting("PLAIT_SIM_SEED").map_or(0..TELLINGS, |seed| seed..seed + 1) {
        println!("PLAIT_SIM_SEED={seed}");
        run_story(seed, adjust, whole).0.expect("a rank that the story needs has ended");
    }
}

/// A descriptor that appends, and stays open to the end.
struct Writer {
    mount: Mount,
    open: Open,
    key: FileKey,
    stream: StreamId,
}

impl Writer {
    async fn new(mount: &Mount, path: usize) -> Alive<Self> {
        let open = Open::new(mount, path);
        let (key, stream) = open.join().await?.expect("the file can be joined");
        Ok(Self { mount: mount.clone(), open, key, stream })
    }

    fn append(&self) -> usize {
        self.open.append(self.stream, Source::default(), 20).expect("the journal has room")
    }

    /// Appends a record, and requires that a sync puts it in the file.
    async fn add(&self) -> Alive<usize> {
        let record = self.append();
        self.mount.attempt(Command::Sync(Some(self.key))).await?.expect("the sync succeeds");
        assert!(self.mount.sim.world().ledger.records[record].shown.is_some());
        Ok(record)
    }

    fn owner(&self) -> Option<usize> {
        let world = self.mount.sim.world();
        let rank = world.server.listing(self.key).head()?.owner()?;
        world.daemons.iter().find(|daemon| daemon.id == rank).map(|daemon| daemon.node)
    }

    /// Makes this rank the file's owner, by cutting it off from the last one for a while.
    async fn own(&self) -> Alive {
        let (mount, sim) = (&self.mount, &self.mount.sim);
        let link = self.owner().filter(|node| *node != mount.node).map(|node| (mount.node, node));
        sim.world().severed.extend(link);
        for _ in 0..2 {
            mount.attempt(Command::Settle(self.key)).await?.expect("an epoch is decided");
            sim.world().severed.clear();
            sim.sleep(3 * SECOND).await;
        }
        assert_eq!(self.owner(), Some(mount.node));
        Ok(())
    }

    fn close(self) {
        self.mount.journal().close(self.stream, 0, self.mount.stamp());
    }
}

/// Leaves a file at rest, with a record.
async fn write_and_rest(mount: &Mount, path: usize) -> Alive {
    let writer = Writer::new(mount, path).await?;
    writer.add().await?;
    let key = writer.key;
    writer.close();
    while mount.sim.world().server.listing(key).is_active() {
        mount.sleep(100 * MILLI).await?;
    }
    mount.sleep(100 * MILLI).await
}
