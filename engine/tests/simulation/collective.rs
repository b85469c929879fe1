//! Collective reads of a file that keeps changing, under each seed's faults.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use futures::future::{join_all, join3};
use plaitfs_engine::format::layout::READERS;
use plaitfs_engine::protocol::{Command, Edition, STRIPE, StripeRead};

use crate::daemon::{Alive, Mount, Sim};
use crate::faults::weather;
use crate::run::run_story;
use crate::scenario::Climate;
use crate::server::{Handle, TOP};
use crate::world::{MILLI, SECOND, Time};

const SEEDS: u64 = 100;
const NAME: &str = "input";
const STRIPES: u64 = 4;
const LEN: u64 = (STRIPES - 1) * STRIPE + 100;

/// Each stripe starts with its number and the file's version.
struct Input {
    inode: Handle,
    /// Of the backing's clock.
    tick: Time,
    version: Cell<u64>,
    changed: Cell<Time>,
    received: Cell<u64>,
}

impl Input {
    fn change(&self, sim: &Sim) {
        self.version.update(|version| version + 1);
        self.changed.set(sim.now() / self.tick * self.tick + 1);
        for number in 0..STRIPES {
            let start = [number, self.version.get()].map(u64::to_le_bytes).concat();
            sim.world().server.inodes[self.inode].write((number * STRIPE) as usize, &start, true);
        }
    }

    async fn read(&self, mount: &Mount, number: u64) -> Alive {
        let (sim, version, changed) = (&mount.sim, self.version.get(), self.changed.get());
        let (anchor, bytes) =
            (sim.world().server.anchor(self.inode, NAME), Arc::new(OnceLock::new()));
        let changed = (changed / SECOND, (changed % SECOND) as u32);
        let edition = Edition { inode: anchor.inode, len: LEN, changed, epoch: None };
        let wanted = StripeRead { anchor, edition, number, lagging: false, bytes: bytes.clone() };
        let before = mount.status().counters.stripe_received_bytes;
        mount.command(Command::Stripe(wanted)).await?;
        self.received.update(|it| it + mount.status().counters.stripe_received_bytes - before);
        // Without a stripe, the caller reads directly.
        let Some(bytes) = bytes.get() else { return Ok(()) };
        let word = |at: usize| u64::from_le_bytes(bytes[at..][..8].try_into().unwrap());
        assert_eq!((bytes.len() as u64, word(0)), ((LEN - number * STRIPE).min(STRIPE), number));
        assert!(word(8) >= version, "a stripe is stale");
        Ok(())
    }

    async fn keep_reading(&self, mount: &Mount, until: Time) -> Alive {
        mount.start().await?.await?;
        while mount.sim.now() < until {
            let first = mount.sim.world().rng.u64(..STRIPES);
            for number in first..STRIPES {
                self.read(mount, number).await?;
            }
            mount.dawdle(SECOND).await?;
        }
        mount.stop().await
    }
}

/// Gives the bytes that ranks have had from each other.
async fn story(sim: Sim, tick: Time) -> u64 {
    let scenario = sim.world().scenario.clone();
    let inode = sim.world().server.create((TOP, NAME)).unwrap();
    sim.world().server.inodes[inode].resize(LEN as usize, true);
    let (version, changed, received) = Default::default();
    let input = Input { inode, tick, version, changed, received };
    input.change(&sim);
    let node = async |node| {
        while input.keep_reading(&Mount::launch(&sim, node), scenario.duration).await.is_err() {
            sim.sleep(SECOND).await;
        }
    };
    let writer = async {
        while sim.now() < scenario.duration {
            sim.sleep(sim.with(|world| world.span(4 * SECOND))).await;
            input.change(&sim);
        }
    };
    join3(join_all((0..scenario.nodes).map(node)), writer, weather(&sim)).await;
    let left = sim.with(|world| world.server.names(world.server.top(READERS)));
    assert!(scenario.climate != Climate::Calm || left.is_empty(), "readers have left {left:?}");
    input.received.get()
}

fn run(seed: u64, tick: Time) -> u64 {
    println!("seed {seed}");
    run_story(seed, |_| (), |sim| story(sim, tick)).0
}

#[test]
fn no_collective_read_is_stale_or_misplaced() {
    let seeds = crate::setting("PLAIT_SIM_SEEDS").map_or(SEEDS, |seeds| seeds / 20);
    let shared = (0..seeds).filter(|seed| run(*seed, 10 * MILLI) > 0).count() as u64;
    assert!(shared >= seeds / 2, "stripes were shared in only {shared} seeds");
}

#[test]
#[should_panic = "a stripe is stale"]
fn a_backing_whose_clock_is_coarser_than_assumed_is_caught() {
    (0..SEEDS).for_each(|seed| _ = run(seed, 500 * MILLI));
}
