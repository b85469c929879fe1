//! A rank goes on with a step long after the others have gone past it.

use futures::future::{join, join3};
use plaitfs_engine::FileKey;
use plaitfs_engine::format::layout::STAGE;
use plaitfs_engine::protocol::Command;

use super::{Writer, tell, write_and_rest};
use crate::ledger::Change;
use crate::sharing;
use crate::traps::When;
use crate::user::Open;
use crate::world::{SECOND, Time};

#[test]
fn a_deposed_owners_slow_write_to_its_stage_log_spoils_no_later_epoch() {
    tell(async |sim, mounts| {
        let (slow, other) = (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        let second = Writer::new(&mounts[0], 1).await?;
        slow.own().await?;
        let caught = sim.trap(0, When::Before, &["write", "stage"]);
        let meanwhile = async {
            let caught = caught.await;
            // These end the first rank's holds, so its next frames would fit where the slow one goes.
            for _ in 0..3 {
                other.add().await?;
            }
            for _ in 0..3 {
                second.add().await?;
            }
            caught.release(sim);
            Ok(())
        };
        let (added, done) = join(slow.add(), meanwhile).await;
        added.and(done)
    });
}

#[test]
fn no_epoch_rests_on_a_stage_log_whose_name_another_has_yet_to_sync() {
    tell(async |sim, mounts| {
        let (first, second) =
            (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[0], 1).await?);
        sim.with(|world| {
            let name = world.daemons[mounts[0].daemon].id.to_string();
            world.server.remove((world.server.top(STAGE), &name)).unwrap();
        });
        let sync = || sim.trap(0, When::Before, &["sync", "stage"]);
        let slow = sync();
        let meanwhile = async {
            let (slow, own) = (slow.await, sync());
            let (added, ()) = join(second.add(), async { own.await.release(sim) }).await;
            slow.release(sim);
            added
        };
        let (added, done) = join(first.add(), meanwhile).await;
        added.and(done).map(drop)
    });
}

#[test]
fn a_task_that_was_suspended_while_its_round_landed_learns_of_it() {
    tell(async |sim, mounts| {
        let host = Writer::new(&mounts[0], 0).await?;
        host.add().await?;
        // Then no task cancels its part.
        sim.world().ledger.recovered_at = Some(Time::MAX);
        let write = async |node: usize, delay| {
            sim.sleep(delay).await;
            assert!(sharing::write(&mounts[node], 60 * SECOND, 20).await?, "the round failed");
            Ok(())
        };
        // The sleeper's offer, which it made before it was bound, has had no reply.
        let sleeper = async {
            loop {
                let caught = sim.trap(0, When::Before, &["rename", ".done"]).await;
                let placed =
                    sim.world().ledger.records.iter().filter(|it| it.part.is_some()).count() == 3;
                if placed {
                    sim.world().severed.insert((0, 1));
                    sim.with(|world| world.nodes[1].suspended_until = world.now + 30 * SECOND);
                }
                caught.release(sim);
                if placed {
                    break;
                }
            }
            sim.sleep(29 * SECOND).await;
            sim.world().severed.clear();
        };
        let ((first, second, last), ()) =
            join(join3(write(0, 0), write(1, 0), write(2, SECOND / 2)), sleeper).await;
        first.and(second).and(last)
    });
}

#[test]
fn a_late_removal_spares_the_file_that_has_moved_to_the_same_inode_number() {
    tell(async |sim, mounts| {
        let (editor, silent) =
            (Writer::new(&mounts[1], 1).await?, Writer::new(&mounts[2], 1).await?);
        editor.add().await?;
        write_and_rest(&mounts[0], 0).await?;
        let doomed = Open::new(&mounts[0], 0);
        let key = FileKey(doomed.anchor.inode);
        let listing = sim.world().server.listing(key);
        let caught = sim.trap(0, When::Before, &["remove", "head"]);
        let meanwhile = async {
            let caught = caught.await;
            mounts[1].command(Command::Unlinked(listing)).await?;
            sim.world().server.next_number = Some(key.0);
            silent.stop_in_a_write(&editor).await?;
            assert!(editor.open.apply(Change::Truncate(0)).await?);
            assert!(
                sim.world().server.listing(key).alias().is_some(),
                "the file has not moved there"
            );
            caught.release(sim);
            Ok(())
        };
        let (unlinked, done) = join(doomed.unlink(), meanwhile).await;
        assert!(sim.world().server.listing(key).alias().is_some(), "the alias is gone");
        unlinked.and(done)
    });
}

#[test]
fn a_leftover_of_nfs_in_a_dead_state_is_cleared() {
    tell(async |sim, mounts| {
        let open = Open::new(&mounts[0], 0);
        sim.with(|world| {
            let files = world.server.top("files");
            let dir = world.server.create((files, &open.anchor.inode.to_string())).unwrap();
            world.server.create((dir, ".nfs000000000001")).unwrap();
        });
        Writer::new(&mounts[0], 0).await?.add().await.map(drop)
    });
}
