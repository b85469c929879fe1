//! A whole job stops while it is writing bytes that it has not staged.

use futures::future::join;
use plaitfs_engine::protocol::Incident;

use super::{Writer, tell_with};
use crate::daemon::Alive;
use crate::scenario::{Scenario, write_once};
use crate::traps::When;
use crate::world::SECOND;

fn never_staging(scenario: &mut Scenario) {
    (scenario.settings.rules, scenario.settings.large) = (write_once(), 1);
}

#[test]
fn a_suspended_jobs_record_comes_late_and_its_stale_write_does_no_harm() {
    for (when, moves) in [(When::Before, 1), (When::After, 0)] {
        tell_with(never_staging, async move |sim, mounts| {
            let (holder, _keeper) =
                (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
            holder.add().await?;
            holder.own().await?;
            let caught = sim.trap(0, when, &["write", "pin."]);
            let meanwhile = async {
                let caught = caught.await;
                for node in [0, 1] {
                    sim.with(|world| world.nodes[node].suspended_until = world.now + 30 * SECOND);
                }
                let other = Writer::new(&mounts[2], 0).await?.add().await?;
                caught.release(sim);
                Alive::Ok(other)
            };
            let (record, other) = join(holder.add(), meanwhile).await;
            let moved = mounts[2].status().incidents.get(&Incident::Move).copied();
            assert_eq!(moved.unwrap_or(0), moves);
            let (record, other, world) = (record?, other?, sim.world());
            let shown = |number: usize| world.ledger.records[number].shown;
            assert_eq!(shown(other) < shown(record), moves > 0);
            Ok(())
        });
    }
}
