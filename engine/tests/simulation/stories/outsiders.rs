//! Someone changes an active main file directly.

use std::cell::Cell;

use futures::future::{join, join_all};
use plaitfs_engine::format::layout::LOST;
use plaitfs_engine::protocol::Command;

use super::{Writer, tell};
use crate::daemon::Alive;
use crate::server::TOP;
use crate::traps::When;
use crate::world::MILLI;

#[test]
fn bytes_appended_from_outside_are_kept_and_so_is_every_record() {
    tell(async |sim, mounts| {
        let (inode, writing) =
            (Writer::new(&mounts[0], 0).await?.open.inode, Cell::new(mounts.len()));
        sim.world().ledger.files[0].tampered = true;
        let writers = join_all(mounts.iter().map(async |mount| {
            let writer = Writer::new(mount, 0).await?;
            let has_met =
                || sim.with(|world| !world.server.names(world.server.top(LOST)).is_empty());
            for _ in (0..100).take_while(|round| *round < 10 || !has_met()) {
                (0..sim.with(|world| world.rng.u8(1..9))).for_each(|_| _ = writer.append());
                mount.attempt(Command::Sync(None)).await?.expect("the sync succeeds");
            }
            writing.update(|count| count - 1);
            Ok(())
        }));
        let outsider = async {
            let mut appended = 0;
            while writing.get() > 0 {
                sim.sleep(sim.with(|world| world.span(100 * MILLI))).await;
                let world = &mut *sim.world();
                let (main, len) = (&mut world.server.inodes[inode], world.rng.usize(1..300));
                main.write(main.bytes.len(), &vec![b'#'; len], true);
                appended += len;
            }
            appended
        };
        let (written, appended) = join(writers, outsider).await;
        written.into_iter().collect::<Alive>()?;

        let server = &sim.world().server;
        let count =
            |file: usize| server.inodes[file].bytes.iter().filter(|byte| **byte == b'#').count();
        let saved: usize =
            server.inodes[server.top(LOST)].entries.values().copied().map(count).sum();
        assert!(saved > 0, "no outside append met an epoch");
        assert_eq!(count(inode) + saved, appended);
        Ok(())
    });
}

#[test]
fn a_late_write_spoils_nothing_that_was_appended_after_a_truncation_from_outside() {
    tell(async |sim, mounts| {
        let (slow, other) = (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        slow.own().await?;
        let caught = sim.trap(0, When::Before, &["write", "pin."]);
        slow.append();
        let caught = caught.await;
        other.add().await?;
        sim.with(|world| {
            world.ledger.files[0].tampered = true;
            world.ledger.records.iter_mut().for_each(|record| record.wiped = true);
            world.server.inodes[other.open.inode].resize(0, true);
        });
        let record = other.append();
        mounts[1].attempt(Command::Sync(None)).await?.expect("the sync succeeds");
        caught.release(sim);
        sim.sleep(100 * MILLI).await;
        let world = sim.world();
        let main = world.server.lookup((TOP, "file0")).unwrap();
        assert_eq!(world.server.inodes[main].bytes, world.ledger.records[record].bytes);
        Ok(())
    });
}

#[test]
fn a_member_hears_of_its_records_that_an_outside_truncation_sent_to_lost_and_found() {
    tell(async |sim, mounts| {
        let (owner, member) =
            (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        owner.own().await?;
        owner.add().await?;
        let (losses, caught) =
            (&mounts[1].journal().losses, sim.trap(0, When::After, &["rename", "head."]));
        let (watch, record) = (losses.watch(), member.append());
        let _never_released = caught.await;
        sim.with(|world| {
            world.kill(0);
            world.ledger.files[0].tampered = true;
            world.ledger.records[record].wiped = true;
            world.server.inodes[member.open.inode].resize(0, true);
        });
        mounts[1].attempt(Command::Sync(None)).await?.expect("the merge succeeds");
        assert!(losses.check(Some(member.key), &watch).is_err());
        let world = sim.world();
        assert!(world.ledger.is_in_lost_and_found(&world.ledger.records[record], &world.server));
        Ok(())
    });
}
