//! A reader gets every record of a rank that answers, or else an error.

use std::mem::discriminant;

use plaitfs_engine::backing::Op;
use plaitfs_engine::format::layout::{Name, SPILLS};
use plaitfs_engine::journal::Source;
use plaitfs_engine::{Result, access};
use rustix::io::Errno;

use super::{Writer, tell, tell_with};
use crate::daemon::Alive;
use crate::ledger::Change;
use crate::sickness::{Calls, Symptom};
use crate::user::Open;
use crate::world::{MILLI, SECOND, Time};

impl Writer {
    /// Merges for a reader, and says whether the record was in the file then.
    async fn reads(&self, record: usize) -> Alive<Result<bool>> {
        let sim = &self.mount.sim;
        let merge = access::merge_first(&sim.world().server.listing(self.key), true).unwrap();
        let merged = self.mount.attempt(merge).await?;
        Ok(merged.map(|_| sim.world().ledger.records[record].shown.is_some()))
    }
}

/// Rank 0 closes a record that has spilled, and has the symptom for so long.
fn spilled(symptom: Symptom, span: Time, succeeds: bool) {
    tell_with(
        |scenario| (scenario.geometry.segment_len, scenario.settings.block) = (4096, 4096),
        async move |sim, mounts| {
            let (holder, reader) =
                (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
            reader.own().await?;
            let len = sim.world().scenario.geometry.capacity() as usize / 12;
            let record = holder.open.append_until_close(holder.stream, Source::default(), len);
            let record = record.await?.expect("it may outgrow the journal");
            sim.with(|world| {
                assert_eq!(world.server.names(world.server.top(SPILLS)).len(), 1);
                world.nodes[0].sickness = Some((symptom, world.now + span));
            });
            // A reader may be the first to meet the trouble, or find it known.
            for _ in 0..2 {
                let (began, read) = (sim.now(), reader.reads(record).await?);
                assert_eq!(read.clone().ok(), succeeds.then_some(true), "{symptom:?}: {read:?}");
                assert!(succeeds || sim.now() - began < 3 * 2 * SECOND);
            }
            reader.add().await?;
            sim.sleep(span + 3 * SECOND).await;
            assert_eq!(reader.reads(record).await?, Ok(true));
            Ok(())
        },
    );
}

fn reads_fail() -> Symptom {
    let read = Op::Read { name: Name::root(), offset: 0, len: 0 };
    Symptom::Fails(Errno::IO, Calls::Like(discriminant(&read)))
}

#[test]
fn a_reader_waits_for_a_spill_that_its_holder_can_soon_read_again() {
    spilled(reads_fail(), 500 * MILLI, true);
    spilled(Symptom::Fails(Errno::STALE, Calls::All), SECOND, true);
    spilled(Symptom::Hangs, 3 * SECOND, true);
    spilled(Symptom::Crawls(200 * MILLI), 60 * SECOND, true);
}

#[test]
fn a_reader_fails_while_a_holder_cannot_read_its_spill() {
    spilled(reads_fail(), 60 * SECOND, false);
    spilled(Symptom::Hangs, 60 * SECOND, false);
    spilled(Symptom::Fails(Errno::STALE, Calls::All), 60 * SECOND, false);
}

#[test]
fn a_reader_fails_only_if_a_rank_that_cannot_set_records_aside_has_later_ones() {
    tell(async |sim, mounts| {
        let (away, owner) = (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        owner.own().await?;
        let older = away.append();
        sim.with(|world| {
            world.nodes[0].suspended_until = world.now + 10 * SECOND;
            let unwritable = Symptom::Fails(Errno::ROFS, Calls::Changes);
            world.nodes[0].sickness = Some((unwritable, world.now + 60 * SECOND));
        });
        sim.sleep(SECOND).await;
        assert!(owner.open.apply(Change::Truncate(0)).await?);
        sim.sleep(15 * SECOND).await;
        assert_eq!(owner.reads(older).await?, Ok(false));
        let later = away.append();
        sim.sleep(SECOND).await;
        assert!(owner.reads(later).await?.is_err() && away.reads(later).await?.is_err());
        sim.sleep(60 * SECOND).await;
        assert_eq!(owner.reads(later).await?, Ok(true));
        Ok(())
    });
}

#[test]
fn a_removed_file_waits_for_a_spill() {
    tell(async |sim, mounts| {
        let (holder, reader) = (Writer::new(&mounts[0], 0).await?, Open::new(&mounts[1], 0));
        holder.own().await?;
        let len = sim.world().scenario.geometry.capacity() as usize / 12;
        let record = holder.open.append_until_close(holder.stream, Source::default(), len);
        let record = record.await?.expect("it may outgrow the journal");
        holder.close();
        sim.with(|world| world.nodes[0].sickness = Some((reads_fail(), world.now + SECOND)));
        Open::new(&mounts[1], 0).unlink().await?;
        sim.sleep(10 * SECOND).await;
        let world = sim.world();
        assert!(world.server.inodes[reader.inode].bytes == world.ledger.records[record].bytes);
        Ok(())
    });
}
