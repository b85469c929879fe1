//! Many ranks append to one file, with no faults. Counts what each rank handles, and audits the file.
//!
//! `PLAIT_SIM_RANKS` lists the sizes to run. Messages and operations take time here, whatever their
//! size, and computing takes none: the counts mean something, but the speed does not.

use std::ops::{Add, Sub};

use futures::future::join_all;
use plaitfs_engine::Stamp;
use plaitfs_engine::journal::{Geometry, Source};
use plaitfs_engine::protocol::{Command, Tree};

use crate::daemon::{Alive, Mount, Sim};
use crate::run::run_story;
use crate::scenario::Scenario;
use crate::user::Open;
use crate::world::{MICRO, MILLI, Time, World};

/// Ranks open the file at random moments of this span.
const JOINING: Time = 250 * MILLI;
const WARM_UP: Time = 300 * MILLI;
const MEASURED: Time = 600 * MILLI;
/// Each rank appends about 100 bytes this often.
const PERIOD: Time = 20 * MILLI;

/// What one rank has sent, received and asked of the backing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
    pub operations: u64,
    /// Written to the backing.
    pub written: u64,
}

impl Traffic {
    fn each(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            messages: combine(self.messages, other.messages),
            bytes: combine(self.bytes, other.bytes),
            operations: combine(self.operations, other.operations),
            written: combine(self.written, other.written),
        }
    }

    fn per(self, count: u64) -> Self {
        let count = Self { messages: count, bytes: count, operations: count, written: count };
        self.each(count, u64::div_ceil)
    }

    fn row(self, ranks: usize, what: &str) -> String {
        let Self { messages, bytes, operations, written } = self;
        format!("| {ranks} | {what} | {messages} | {bytes} | {operations} | {written} |")
    }
}

#[derive(Debug)]
struct Report {
    /// These two are for each rank, on average.
    joining: Traffic,
    leaving: Traffic,
    /// These two are for each epoch. The busiest is the greatest of each count, whoever has it.
    owner: Traffic,
    busiest: Traffic,
    epochs: u64,
    records: usize,
    /// The worst that an owner's status showed.
    clock_error: Time,
}

/// Each rank's traffic so far, and the epochs that it has decided.
fn meters(world: &mut World) -> Vec<(Traffic, u64)> {
    let daemons = world.daemons.iter();
    daemons
        .map(|d| (d.traffic, d.rank.as_ref().unwrap().status(Stamp::MIN).counters.epochs))
        .collect()
}

fn average(world: &mut World) -> Traffic {
    let sum = world.daemons.iter().fold(Traffic::default(), |sum, d| sum.each(d.traffic, u64::add));
    sum.per(world.daemons.len() as u64)
}

async fn story(sim: Sim, burst: usize) -> Report {
    let nodes = sim.world().scenario.nodes;
    let mounts: Vec<_> = (0..nodes).map(|node| Mount::launch(&sim, node)).collect();
    let handles = join_all(mounts.iter().map(async |mount| {
        mount.start().await?.await?;
        mount.sleep(sim.with(|world| world.rng.i64(0..JOINING))).await?;
        let open = Open::new(mount, 0);
        let (_, stream) = open.join().await?.expect("every rank joins");
        Ok((mount, open, stream))
    }));
    let handles = handles.await.into_iter().collect::<Alive<Vec<_>>>().unwrap();
    let joining = sim.with(average);

    let end = sim.now() + WARM_UP + MEASURED;
    let writers = join_all(handles.iter().map(async |(mount, open, stream)| {
        mount.sleep(sim.with(|world| world.rng.i64(0..PERIOD))).await?;
        while sim.now() < end {
            for _ in 0..burst {
                open.append(*stream, Source::default(), 92).expect("the journal has room");
            }
            mount.sleep(PERIOD).await?;
        }
        mount.command(Command::Sync(None)).await
    }));
    let meter = async {
        sim.sleep(WARM_UP).await;
        let before = sim.with(meters);
        sim.sleep(MEASURED).await;
        let since = sim.with(meters).into_iter().zip(before);
        since.map(|(now, then)| (now.0.each(then.0, u64::sub), now.1 - then.1)).collect::<Vec<_>>()
    };
    let (synced, measured) = futures::future::join(writers, meter).await;
    synced.into_iter().collect::<Alive<Vec<_>>>().unwrap();
    let records = sim.world().ledger.records.len();
    assert_eq!(sim.world().ledger.files[0].records.len(), records, "a sync left records out");
    let (owner, epochs) = *measured.iter().max_by_key(|(_, epochs)| *epochs).unwrap();
    let busiest = measured.iter().fold(owner, |most, (one, _)| most.each(*one, u64::max));
    let (owner, busiest) = (owner.per(epochs), busiest.per(epochs));
    println!("{}", joining.row(nodes, "starting and joining, each rank"));
    println!("{}", owner.row(nodes, "owner, each epoch"));
    println!("{}", busiest.row(nodes, "busiest rank, each epoch"));

    let before = sim.with(average);
    join_all(mounts.iter().map(Mount::stop)).await.into_iter().collect::<Alive>().unwrap();
    let leaving = sim.with(average).each(before, u64::sub);
    sim.with(|world| {
        world.audit_records();
        world.audit_leavings();
    });

    let clock_error = sim.world().ledger.clock_error;
    Report { joining, leaving, owner, busiest, epochs, records, clock_error }
}

/// Runs the shipped settings, with `burst` records from each rank in each period.
fn simulate(ranks: usize, burst: usize, vary: fn(&mut Scenario)) -> Report {
    let adjust = |scenario: &mut Scenario| {
        scenario.calm();
        *scenario = Scenario {
            nodes: ranks,
            settings: (&plaitfs_config::Config::default()).into(),
            geometry: Geometry { segment_len: 4096, max_segments: 64 },
            net_latency: 50 * MICRO,
            disk_latency: 2 * MILLI,
            ..scenario.clone()
        };
        vary(scenario);
    };
    run_story(0, adjust, |sim| story(sim, burst)).0
}

#[test]
fn the_owners_messages_stay_flat_as_ranks_are_added() {
    let sizes = std::env::var("PLAIT_SIM_RANKS").unwrap_or("100,1000".into());
    let size = |text: &str| text.trim().parse().expect("PLAIT_SIM_RANKS is like 100,1000,10000");
    println!("\n| Ranks | Simulated | Messages | Bytes | Backing operations | Bytes written |");
    let mut first = None;
    for ranks in sizes.split(',').map(size) {
        let Report { joining, leaving, owner, epochs, records, .. } = simulate(ranks, 1, |_| ());
        println!("{}", leaving.row(ranks, "leaving, each rank"));
        println!("{ranks} ranks: {epochs} epochs measured, {records} records checked");
        let (least_joining, least) = *first.get_or_insert((joining, owner));
        assert!(owner.messages < 2 * least.messages, "{owner:?} against {least:?}");
        assert!(owner.operations < 2 * least.operations, "{owner:?} against {least:?}");
        assert!(leaving.messages < least_joining.messages, "{leaving:?}, {least_joining:?}");
        assert!(joining.messages < 4 * least_joining.messages, "{joining:?}, {least_joining:?}");
    }
}

#[test]
fn the_owner_handles_no_more_for_ten_times_the_records() {
    let (light, heavy) = (simulate(100, 1, |_| ()), simulate(100, 10, |_| ()));
    assert!(heavy.busiest.bytes > 5 * light.busiest.bytes, "{heavy:?} against {light:?}");
    // Its own records go to a merger like any other member's.
    assert!(heavy.owner.bytes < light.owner.bytes * 3 / 2, "{heavy:?} against {light:?}");
    assert!(heavy.owner.written < light.owner.written * 11 / 10, "{heavy:?} against {light:?}");
}

#[test]
fn the_status_shows_the_clock_error_of_every_hop() {
    let chain = simulate(25, 1, |scenario| {
        (scenario.settings.tree, scenario.net_latency) =
            (Tree { threshold: 0, fanout: 1 }, 800 * MICRO);
    });
    // No message takes under an eighth of the latency, so no hop's error can be less.
    assert!(chain.clock_error >= 24 * 100 * MICRO, "{chain:?}");
}
