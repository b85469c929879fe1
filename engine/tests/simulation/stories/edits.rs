//! An edit is made once, however long its rank is away, and whatever a crash undoes.

use std::mem::discriminant;

use futures::future::join;
use plaitfs_config::Records;
use plaitfs_engine::backing::Op;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::journal::{Append, Source};
use plaitfs_engine::protocol::{Command, Edit};
use rustix::io::Errno;

use super::{Writer, tell, tell_with, write_and_rest};
use crate::daemon::Alive;
use crate::ledger::Change;
use crate::sickness::{Calls, Symptom};
use crate::traps::When;
use crate::user::Open;
use crate::world::{MILLI, SECOND, Time};

impl Writer {
    /// Leaves this rank killed, in the middle of writing an epoch, and the file with `next`.
    pub(super) async fn stop_in_a_write(&self, next: &Writer) -> Alive {
        let (mount, sim) = (&self.mount, &self.mount.sim);
        self.own().await?;
        let caught = sim.trap(mount.node, When::Before, &["write", "pin."]);
        self.append();
        let syncing = mount.attempt(Command::Sync(None));
        let _ = join(syncing, async { (caught.await, sim.world().kill(mount.node)) }).await;
        next.add().await.map(drop)
    }
}

/// The owner is stopped in a truncation that the first rank wants, while another adds a record and makes
/// more edits than a frame remembers. `outcome` is whether the truncation succeeds, and the record is left.
fn overtaken(when: When, words: &'static [&'static str], outcome: (bool, bool)) {
    for owner in [0, 2] {
        tell(async move |sim, mounts| {
            let (other, owning) =
                (Writer::new(&mounts[1], 0).await?, Writer::new(&mounts[owner], 0).await?);
            other.add().await?;
            owning.own().await?;
            let (open, caught) = (Open::new(&mounts[0], 0), sim.trap(owner, when, words));
            let meanwhile = async {
                let caught = caught.await;
                sim.with(|world| world.nodes[0].suspended_until = world.now + 30 * SECOND);
                // The editor is to hear nothing more of its edit.
                sim.world().severed.insert((2, 0));
                let record = other.add().await?;
                let offset = sim.world().ledger.files[0].records.last().unwrap().0;
                for count in 0..40 {
                    assert!(other.open.apply(Change::Overwrite(offset, b'A' + count % 26)).await?);
                }
                caught.release(sim);
                Alive::Ok(record)
            };
            let (truncated, record) = join(open.apply(Change::Truncate(0)), meanwhile).await;
            let (record, world) = (record?, &mut *sim.world());
            world.severed.clear();
            let kept = world.ledger.files[0].records.iter().any(|(_, kept)| *kept == record);
            assert_eq!((truncated?, kept), outcome, "with rank {owner} as the owner");
            Ok(())
        });
    }
}

#[test]
fn a_truncation_that_was_made_is_not_made_again() {
    overtaken(When::After, &["truncate", "pin."], (true, true));
}

#[test]
fn a_truncation_that_may_have_been_made_fails_and_is_not_made_again() {
    overtaken(When::After, &["rename", "head."], (false, true));
}

#[test]
fn a_truncation_that_was_never_decided_is_made_afterwards() {
    overtaken(When::Before, &["rename", "head."], (true, false));
}

#[test]
fn an_owner_that_comes_back_to_a_truncation_that_is_over_seals_no_held_line() {
    for change in [Change::Truncate(0), Change::Overwrite(0, b'A')] {
        tell(async move |sim, mounts| {
            let (owner, editor) =
                (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
            owner.own().await?;
            owner.add().await?;
            let (holder, caught) =
                (Writer::new(&mounts[2], 0).await?, sim.trap(0, When::After, &["stat", "pin."]));
            let (made, caught) = join(editor.open.apply(change), caught).await;
            assert!(made?);
            let (journal, source) = (mounts[2].journal(), Source { handle: 7, process: 7 });
            let half = Append::whole(Default::default(), mounts[2].stamp(), b"half a line");
            let mut half = Append { source, records: Records::Close, ..half };
            journal.append(holder.stream, &mut half).unwrap();
            caught.release(sim);
            sim.sleep(10 * SECOND).await;
            assert_eq!(journal.usage().backlog_bytes, 11, "it is no longer held");
            journal.abandon(holder.stream, &half, &Errno::IO.into());
            Ok(())
        });
    }
}

#[test]
fn an_edit_leaves_the_file_with_its_owner() {
    tell(async |sim, mounts| {
        let (owner, editor) =
            (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        owner.own().await?;
        owner.add().await?;
        for change in [Change::Overwrite(0, b'A'), Change::Truncate(0)] {
            assert!(editor.open.apply(change).await?);
            assert_eq!(editor.owner(), Some(0));
        }
        assert_eq!(sim.world().server.inodes[owner.open.inode].bytes, b"");
        Ok(())
    });
}

#[test]
fn a_crash_brings_back_no_truncation_of_a_file_that_has_since_been_written_directly() {
    tell_with(
        |scenario| scenario.rates.crash = f64::MIN_POSITIVE,
        async |sim, mounts| {
            write_and_rest(&mounts[0], 0).await?;
            let open = Open::new(&mounts[0], 0);
            assert!(open.apply(Change::Truncate(0)).await?);
            sim.sleep(200 * MILLI).await;
            let inode = sim.with(|world| {
                assert_eq!(world.server.keys(), [], "the state is still there");
                let inode = open.inode;
                world.ledger.files[0].tampered = true;
                world.server.inodes[inode].write(0, b"results", true);
                world.crash_losing(1.0);
                inode
            });
            Open::new(&mounts[1], 0).read().await?;
            sim.sleep(5 * SECOND).await;
            let world = sim.world();
            let name = world.server.path_of(world.server.inodes[inode].number);
            assert_eq!(
                (name, &world.server.inodes[inode].bytes[..]),
                (Some("file0"), &b"results"[..])
            );
            Ok(())
        },
    );
}

#[test]
fn a_file_that_was_renamed_moves_under_its_new_name() {
    tell(async |sim, mounts| {
        let (editor, silent) =
            (Writer::new(&mounts[1], 0).await?, Writer::new(&mounts[2], 0).await?);
        silent.stop_in_a_write(&editor).await?;
        editor.open.rename().await?;
        assert!(editor.open.apply(Change::Truncate(0)).await?);
        editor.add().await?;
        assert_eq!(
            sim.world().server.path_of(editor.open.anchor.inode),
            None,
            "the file has not moved"
        );
        Ok(())
    });
}

#[test]
fn a_truncation_that_was_finished_while_its_command_hung_is_not_made_again() {
    tell(async |sim, mounts| {
        let other = Writer::new(&mounts[1], 0).await?;
        other.add().await?;
        Writer::new(&mounts[0], 0).await?.own().await?;
        let (open, deciding) =
            (Open::new(&mounts[0], 0), sim.trap(0, When::After, &["rename", "head."]));
        let meanwhile = async {
            let deciding = deciding.await;
            let set_len = discriminant(&Op::SetLen { name: Name::root(), len: 0 });
            sim.world().nodes[0].sickness =
                Some((Symptom::Fails(Errno::IO, Calls::Like(set_len)), Time::MAX));
            deciding.release(sim);
            // The owner lists its directory after each failure, and after three the command does.
            for _ in 0..3 {
                sim.trap(0, When::After, &["list"]).await.release(sim);
            }
            let hung = sim.trap(0, When::Before, &["list"]).await;
            sim.world().nodes[0].sickness = None;
            sim.sleep(3 * SECOND).await;
            let record = other.add().await?;
            for count in 0..40 {
                assert!(other.open.apply(Change::Overwrite(0, b'A' + count % 26)).await?);
            }
            hung.release(sim);
            Alive::Ok(record)
        };
        let (truncated, record) = join(open.apply(Change::Truncate(0)), meanwhile).await;
        assert!(truncated?);
        assert_eq!(sim.world().ledger.files[0].records, [(0, record?)]);
        Ok(())
    });
}

#[test]
fn a_file_that_another_rank_moves_during_the_search_for_its_name_is_still_truncated() {
    tell(async |sim, mounts| {
        let (searcher, mover) =
            (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
        Writer::new(&mounts[2], 0).await?.stop_in_a_write(&searcher).await?;
        let caught = sim.trap(0, When::Before, &["find"]);
        let meanwhile = async {
            let caught = caught.await;
            sim.world().severed.insert((1, 0));
            let moved = mover.open.apply(Change::Truncate(0)).await;
            sim.world().severed.clear();
            caught.release(sim);
            moved
        };
        let (truncated, moved) = join(searcher.open.apply(Change::Truncate(0)), meanwhile).await;
        assert!(moved? && truncated?);
        Ok(())
    });
}

#[test]
fn a_truncation_overtakes_an_overwrite_that_there_is_no_room_for() {
    tell(async |sim, mounts| {
        let writer = Writer::new(&mounts[0], 0).await?;
        writer.add().await?;
        let caught = sim.trap(0, When::After, &["rename", "head."]);
        let edit = Edit::Overwrite { offset: 100, bytes: vec![b'A'].into() };
        let filling = async {
            let caught = caught.await;
            sim.world().server.full = true;
            caught.release(sim);
        };
        let overwriting = mounts[0].attempt(Command::Edit(writer.open.anchor.clone(), edit));
        assert!(join(overwriting, filling).await.0?.unwrap_err().is_no_space());
        let (truncated, later) = (sim.trap(0, When::After, &["truncate", "pin."]), sim.clone());
        let _freeing = sim.spawn(async move {
            let truncated = truncated.await;
            later.world().server.full = false;
            truncated.release(&later);
        });
        assert!(writer.open.apply(Change::Truncate(0)).await?);
        writer.add().await.map(drop)
    });
}

/// Another rank finishes a move. The mover's swap lands before the `landing`th of its operations, and a
/// crash undoes that `later` operations on.
fn swap_undone(landing: usize, later: usize) {
    tell_with(
        |scenario| scenario.rates.crash = f64::MIN_POSITIVE,
        async move |sim, mounts| {
            let (finisher, mover) =
                (Writer::new(&mounts[0], 0).await?, Writer::new(&mounts[1], 0).await?);
            Writer::new(&mounts[2], 0).await?.stop_in_a_write(&mover).await?;
            mover.own().await?;
            let swapping = sim.trap(1, When::Before, &["into place"]);
            let _truncating = sim.spawn(async move { mover.open.apply(Change::Truncate(0)).await });
            let mut swapping = Some(swapping.await);
            let (linking, mount) = (sim.trap(0, When::After, &["link", "old."]), mounts[0].clone());
            let key = finisher.key;
            let settling = sim.spawn(async move { mount.insist(Command::Settle(key)).await });
            let mut caught = linking.await;
            for step in 0..=landing + later {
                let next = sim.trap(0, When::Before, &[]);
                caught.release(sim);
                caught = next.await;
                if let Some(swapping) = swapping.take_if(|_| step == landing) {
                    let swapped = sim.trap(1, When::After, &["into place"]);
                    swapping.release(sim);
                    let _never_released = swapped.await;
                    sim.world().kill(1);
                }
            }
            sim.world().crash_losing(1.0);
            caught.release(sim);
            settling.await?;
            Writer::new(&mounts[0], 0).await?.add().await.map(drop)
        },
    );
}

#[test]
fn a_file_keeps_its_name_if_a_crash_undoes_the_swap_that_another_rank_has_seen() {
    (2..7).for_each(|landing| (0..4).for_each(|later| swap_undone(landing, later)));
}
