//! A removed file that there is no room to merge is dropped, but not the records of a rank that was away.

use std::mem::discriminant;

use plaitfs_engine::access;
use plaitfs_engine::backing::Op;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::journal::Source;
use rustix::io::Errno;

use super::{Writer, tell};
use crate::daemon::{Mount, Sim};
use crate::ledger::Change;
use crate::server::TOP;
use crate::sickness::{Calls, Symptom};
use crate::traps::When;
use crate::user::Open;
use crate::world::{MILLI, SECOND};

fn is_saved(sim: &Sim, record: usize) -> bool {
    let world = sim.world();
    world.ledger.is_in_lost_and_found(&world.ledger.records[record], &world.server)
}

#[test]
fn a_rank_that_recovers_on_a_full_backing_saves_what_was_left_for_a_removed_file() {
    tell(async |sim, mounts| {
        let writer = Writer::new(&mounts[0], 0).await?;
        let caught = sim.trap(0, When::Before, &["write", "pin."]);
        writer.append();
        let _never_released = caught.await;
        let record = writer.append();
        sim.world().kill(0);
        sim.sleep(MILLI).await;
        sim.with(|world| {
            world.server.remove((TOP, "file0")).unwrap();
            let removal = world.ledger.begin(0, mounts[1].daemon, Change::Unlink, world.now);
            world.ledger.end_edit(0, removal, world.now);
        });
        sim.sleep(MILLI).await;
        let (again, caught) =
            (Mount::launch(sim, 0), sim.trap(0, When::Before, &["write", "pin."]));
        let recovery = again.start().await?;
        let caught = caught.await;
        sim.world().server.full = true;
        caught.release(sim);
        sim.sleep(10 * SECOND).await;
        assert_eq!(sim.world().server.keys(), [], "the file still takes up space");
        sim.world().server.full = false;
        recovery.await?;
        assert!(is_saved(sim, record));
        again.stop().await
    });
}

#[test]
fn a_suspended_rank_saves_its_records_of_an_open_file_that_was_dropped() {
    tell(async |sim, mounts| {
        let (away, owner) = (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        owner.own().await?;
        let (kept, dropped) = (away.append(), owner.append());
        let open = Open::new(&mounts[1], 0);
        owner.close();
        sim.with(|world| {
            (world.nodes[0].suspended_until, world.server.full) = (world.now + 30 * SECOND, true)
        });
        open.unlink().await?;
        sim.sleep(20 * SECOND).await;
        assert_eq!(sim.world().server.keys(), [], "the file still takes up space");
        sim.world().server.full = false;
        sim.sleep(30 * SECOND).await;
        assert_eq!((is_saved(sim, kept), is_saved(sim, dropped)), (true, false));
        Ok(())
    });
}

#[test]
fn a_record_from_after_the_last_look_at_a_dropped_file_is_saved() {
    tell(async |sim, mounts| {
        let (owner, late) = (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        owner.own().await?;
        late.add().await?;
        // A stream with nothing pending would end at the first cut.
        late.append();
        let (dropped, descriptor) = (owner.append(), Open::new(&mounts[1], 0));
        let (listing, stream) = (sim.world().server.listing(late.key), late.stream);
        [owner, late].into_iter().for_each(Writer::close);
        sim.world().server.full = true;
        let marking = sim.trap(0, When::Before, &["touch", "pin."]);
        let unlink = sim.spawn(Open::new(&mounts[0], 0).unlink());
        let marking = marking.await;
        let len = sim.world().server.visible(descriptor.inode).len() as u64;
        access::reopen(&mounts[1].journal(), &listing, len).expect("its rank still has the stream");
        let kept = descriptor.append(stream, Source::default(), 20).expect("the journal has room");
        marking.release(sim);
        unlink.await?;
        sim.sleep(10 * SECOND).await;
        assert_eq!(sim.world().server.keys(), [], "the file still takes up space");
        sim.world().server.full = false;
        sim.sleep(10 * SECOND).await;
        assert_eq!((is_saved(sim, kept), is_saved(sim, dropped)), (true, false));
        Ok(())
    });
}

#[test]
fn no_other_error_takes_records_from_the_reader_of_a_removed_file() {
    tell(async |sim, mounts| {
        let (writer, reader) = (Writer::new(&mounts[0], 0).await?, Open::new(&mounts[0], 0));
        writer.add().await?;
        let record = writer.append();
        writer.close();
        let stage = Op::empty(Name::root());
        let failing = Symptom::Fails(Errno::IO, Calls::Like(discriminant(&stage)));
        sim.with(|world| world.nodes[0].sickness = Some((failing, world.now + 10 * SECOND)));
        Open::new(&mounts[0], 0).unlink().await?;
        sim.sleep(20 * SECOND).await;
        let world = sim.world();
        assert!(
            world.server.inodes[reader.inode].bytes.ends_with(&world.ledger.records[record].bytes)
        );
        Ok(())
    });
}
