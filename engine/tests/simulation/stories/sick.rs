//! One rank's view of the backing goes wrong for good, in each way and in each of its roles.

use futures::future::{join, join_all, select_all};
use plaitfs_engine::protocol::Command;

use super::{Writer, tell, tell_with};
use crate::daemon::{Alive, Mount, Sim};
use crate::ledger::Change;
use crate::sickness::{Calls, ERRORS, Symptom};
use crate::traps::When;
use crate::world::{MILLI, SECOND, Time};

const DEADLINE: Time = 2 * SECOND;

fn symptoms() -> impl Iterator<Item = Symptom> {
    let failures = ERRORS
        .into_iter()
        .flat_map(|errno| [Calls::All, Calls::Changes].map(|calls| Symptom::Fails(errno, calls)));
    [Symptom::Hangs, Symptom::Crawls(500 * MILLI), Symptom::Crawls(1900 * MILLI)]
        .into_iter()
        .chain(failures)
}

/// Rank 0 falls sick with most of an epoch's bytes, while `owner` has the file.
async fn others_go_on(sim: &Sim, mounts: &[Mount], symptom: Symptom, owner: usize) -> Alive {
    let mut writers = Vec::new();
    for mount in mounts {
        writers.push(Writer::new(mount, 0).await?);
    }
    writers[owner].own().await?;
    let began = sim.now();
    sim.world().nodes[0].sickness = Some((symptom, began + 60 * SECOND));
    let pending: Vec<_> = (0..12).map(|_| writers[0].append()).collect();
    writers[1].add().await?;
    writers[2].add().await?;
    assert!(
        sim.now() - began < 2 * DEADLINE,
        "{symptom:?} held the others up for {} ns",
        sim.now() - began
    );
    let shown = |record: &usize| sim.world().ledger.records[*record].shown.is_some();
    assert!(pending.iter().all(shown), "the sick rank's records were left out");
    if owner == 0 {
        let peers = mounts[1].status().peers;
        assert_eq!(peers.iter().filter(|peer| peer.sick && peer.reachable).count(), 1, "{peers:?}");
    }
    sim.sleep(60 * SECOND).await;
    Ok(())
}

#[test]
fn the_others_go_on_within_two_deadlines_whatever_is_wrong_with_a_sick_rank() {
    for (symptom, owner) in symptoms().flat_map(|symptom| [(symptom, 0), (symptom, 1)]) {
        tell(async move |sim, mounts| others_go_on(sim, mounts, symptom, owner).await);
    }
}

#[test]
fn no_error_of_any_length_sets_a_record_aside() {
    for errno in ERRORS {
        tell(async move |sim, mounts| {
            let writer = Writer::new(&mounts[0], 0).await?;
            writer.add().await?;
            let (record, until) = (writer.append(), sim.now() + 120 * SECOND);
            sim.world().nodes[0].sickness = Some((Symptom::Fails(errno, Calls::All), until));
            while sim.now() + 10 * SECOND < until {
                let synced = mounts[0].attempt(Command::Sync(None)).await?;
                assert!(synced.unwrap_err().to_string().contains(&errno.to_string()));
                assert!(mounts[0].status().sickness.is_some());
                sim.sleep(7 * SECOND).await;
            }
            sim.sleep(20 * SECOND).await;
            assert!(
                sim.world().ledger.records[record].shown.is_some(),
                "it did not recover by itself"
            );
            assert_eq!(mounts[0].status().sickness, None);
            Ok(())
        });
    }
}

#[test]
fn a_backing_that_is_slow_for_everyone_makes_nobody_sick() {
    tell_with(
        |scenario| scenario.settings.epoch_records = 100,
        async |sim, mounts| {
            let (owner, other) =
                (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
            owner.own().await?;
            let incidents = mounts[1].status().incidents;
            let slow = Some((Symptom::Crawls(3 * SECOND), sim.now() + 100 * SECOND));
            sim.world().nodes.iter_mut().for_each(|node| node.sickness = slow);
            other.add().await?;
            other.add().await?;
            assert_eq!(mounts[1].status().incidents, incidents);
            sim.world().nodes.iter_mut().for_each(|node| node.sickness = None);
            Ok(())
        },
    );
}

#[test]
fn a_sick_owner_that_then_dies_is_not_waited_for() {
    tell(async |sim, mounts| {
        let writers = [Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?];
        writers[0].own().await?;
        let caught = sim.trap(0, When::After, &["rename", "head."]);
        writers[0].append();
        let caught = caught.await;
        // Each rank in turn takes the epoch over, fails to write it, and is sick for the other.
        sim.world().server.full = true;
        caught.release(sim);
        writers[1].append();
        sim.sleep(30 * SECOND).await;
        let dead = writers[0].owner().expect("the file is active");
        sim.with(|world| (world.kill(dead), world.server.full = false));
        let began = sim.now();
        writers[1 - dead].add().await?;
        assert!(sim.now() - began < 3 * DEADLINE);
        Ok(())
    });
}

#[test]
fn ranks_that_take_turns_to_fail_on_a_full_backing_can_still_truncate() {
    tell(async |sim, mounts| {
        let writers = [Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?];
        for writer in &writers {
            writer.own().await?;
            writer.add().await?;
        }
        let caught = sim.trap(1, When::After, &["rename", "head."]);
        writers.iter().for_each(|writer| _ = writer.append());
        let caught = caught.await;
        sim.world().server.full = true;
        caught.release(sim);
        sim.sleep(150 * SECOND).await;
        let traps = [0, 1].map(|node| Box::pin(sim.trap(node, When::After, &["truncate", "pin."])));
        let freeing = async {
            let (truncated, ..) = select_all(traps).await;
            sim.world().traps.clear();
            sim.world().server.full = false;
            truncated.release(sim);
        };
        assert!(join(writers[0].open.apply(Change::Truncate(0)), freeing).await.0?);
        writers[0].add().await.map(drop)
    });
}

#[test]
fn ranks_that_are_all_short_of_bandwidth_get_their_epochs_written() {
    tell_with(
        |scenario| {
            let settings = &mut scenario.settings;
            (settings.block, settings.stripe, settings.epoch_bytes, settings.epoch_records) =
                (200, 200, 4000, 100);
            scenario.geometry.segment_len = 8192;
        },
        async |sim, mounts| {
            let mut writers = Vec::new();
            for mount in mounts {
                writers.push(Writer::new(mount, 0).await?);
            }
            // A block takes two deadlines, and a small write no time.
            let slow = Some((Symptom::Starves(20 * MILLI), Time::MAX));
            sim.world().nodes.iter_mut().for_each(|node| node.sickness = slow);
            writers.iter().for_each(|writer| (0..8).for_each(|_| _ = writer.append()));
            join_all(writers.iter().map(Writer::add))
                .await
                .into_iter()
                .collect::<Alive<Vec<_>>>()?;
            sim.world().nodes.iter_mut().for_each(|node| node.sickness = None);
            Ok(())
        },
    );
}

#[test]
fn a_slow_sync_does_not_wait_for_the_later_records_of_others() {
    tell_with(
        |scenario| {
            let settings = &mut scenario.settings;
            (settings.stripe, settings.epoch_bytes, settings.epoch_records) = (20, 20, 1);
            scenario.geometry.segment_len = 8192;
        },
        async |sim, mounts| {
            let (busy, brief) =
                (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
            busy.own().await?;
            let slow = Some((Symptom::Crawls(200 * MILLI), Time::MAX));
            sim.world().nodes.iter_mut().for_each(|node| node.sickness = slow);
            let own = brief.append();
            sim.sleep(50 * MILLI).await;
            let later: Vec<_> = (0..40).map(|_| busy.append()).collect();
            sim.sleep(50 * MILLI).await;
            mounts[1].attempt(Command::Sync(None)).await?.expect("the sync succeeds");
            let shown = |record: usize| sim.world().ledger.records[record].shown.is_some();
            assert!(shown(own) && !shown(later[39]));
            sim.world().nodes.iter_mut().for_each(|node| node.sickness = None);
            Ok(())
        },
    );
}
