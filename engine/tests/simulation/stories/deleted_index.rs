//! Someone deletes a file's index from outside, while every rank has the file open.

use futures::future::{join, join_all};
use plaitfs_engine::format::layout::{LOST, Name};
use plaitfs_engine::format::listing::Item;
use plaitfs_engine::journal::Source;
use plaitfs_engine::protocol::Command;

use crate::daemon::{Alive, Mount, Sim};
use crate::run::run_story;
use crate::scenario::Scenario;
use crate::user::Open;
use crate::world::{MILLI, SECOND, World};

#[test]
fn appends_through_open_handles_outlive_the_deletion_of_the_index() {
    (0..100).for_each(|seed| _ = run_story(seed, Scenario::calm, story));
}

async fn story(sim: Sim) {
    let mut handles = Vec::new();
    for node in 0..sim.with(|world| world.scenario.nodes) {
        let mount = Mount::launch(&sim, node);
        mount.start().await.unwrap().await.unwrap();
        let open = Open::new(&mount, 0);
        let (_, stream) = open.join().await.unwrap().unwrap();
        handles.push((mount, open, stream));
    }
    let writers = join_all(handles.iter().map(async |(mount, open, stream)| {
        for _ in 0..20 {
            open.append(*stream, Source::default(), 20).expect("the handle stays good");
            mount.command(Command::Sync(None)).await?;
            mount.dawdle(200 * MILLI).await?;
        }
        Ok(())
    }));
    let vandal = async {
        while sim.world().ledger.files[0].records.len() < 10 || !sim.with(delete_finished_head) {
            sim.sleep(MILLI).await;
        }
    };
    join(writers, vandal).await.0.into_iter().collect::<Alive>().unwrap();
    sim.sleep(SECOND).await;
    for (mount, ..) in &handles {
        mount.stop().await.unwrap();
    }
    let world = sim.world();
    assert_eq!(world.ledger.files[0].records.len(), 20 * handles.len());
    assert_eq!(world.server.names(world.server.top(LOST)), [""; 0]);
    world.audit_leavings();
    world.audit_rest();
}

/// Without a head a mount shows the whole file, so one that hides unwritten bytes is left alone.
fn delete_finished_head(world: &mut World) -> bool {
    let key = world.server.keys()[0];
    let head = world.server.listing(key).head().unwrap();
    let dir = world.server.find(&Name::state(key)).unwrap();
    head.is_finished() && world.server.remove((dir, &Item::Head(head).to_string())).is_ok()
}
