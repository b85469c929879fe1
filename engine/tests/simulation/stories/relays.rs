//! A relay only saves messages.

use futures::future::try_join_all;
use plaitfs_engine::protocol::Tree;

use super::{Writer, tell_with};
use crate::scenario::Scenario;
use crate::world::{MILLI, SECOND};

#[test]
fn the_ranks_behind_a_silent_relay_are_merged_in_time() {
    let chain = |scenario: &mut Scenario| scenario.settings.tree = Tree { threshold: 0, fanout: 1 };
    tell_with(chain, async |sim, mounts| {
        let writers = try_join_all(mounts.iter().map(|mount| Writer::new(mount, 0))).await?;
        writers[0].own().await?;
        sim.with(|world| world.nodes[1].suspended_until = world.now + 10 * SECOND);
        let behind = writers[2].append();
        sim.sleep(MILLI).await;
        let later = writers[0].add().await?;
        let shown = |record: usize| sim.world().ledger.records[record].shown;
        assert!(shown(behind).is_some() && shown(behind) <= shown(later), "a record is late");
        Ok(())
    });
}
