//! Moves a file to a fresh inode, out of the reach of ranks that may wake up and write to the old one.

use rustix::io::Errno;

use super::Owner;
use crate::backing::Op;
use crate::format::frame::{Pin, State, Work};
use crate::format::layout::Name;
use crate::format::listing::Item;
use crate::protocol::operations::unless_missing;
use crate::{Error, FileKey, Result};

fn unless_there(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.errno() == Errno::EXIST { Ok(()) } else { Err(error) })
}

impl Owner {
    /// Copies the first `state.len` bytes to a fresh inode, and makes `state` name it. What unconfirmed
    /// writers may write to those bytes meanwhile is what is there already.
    pub(super) async fn prepare_move(&self, state: &mut State) -> Result<Work> {
        let (core, key) = (&self.core, self.file.key);
        let old = state.required_pin()?;
        let temp = Name::temp(core.me, core.runtime.serial());
        self.untidy.set(true);
        let linked = async {
            core.run(Op::Copy { from: self.main_file(state)?, to: temp.clone(), len: state.len })
                .await?;
            let stat = core.stat(temp.clone()).await?;
            let pin = Pin { inode: stat.inode, epoch: state.epoch, nonce: core.runtime.random() };
            for item in [Item::Swap(pin), Item::Pin(pin)] {
                unless_there(
                    core.run(Op::Link { from: temp.clone(), to: Name::item(key, item) }).await,
                )?;
            }
            self.sync_head().await.map(|()| (pin, stat.birth))
        };
        let linked = linked.await;
        let _ = core.run(Op::Unlink(temp)).await;
        let (pin, birth) = linked?;
        (state.inode, state.birth, state.pin) = (pin.inode, birth, Some(pin));
        state.unconfirmed.clear();
        Ok(Work::Move { old })
    }

    /// Each step is harmless when repeated. The swap link is used up by the rename, so that happens once.
    pub(super) async fn finish_move(&self, state: &State, old: Pin) -> Result<()> {
        let (core, key) = (&self.core, self.file.key);
        let pin = state.required_pin()?;
        let kept = |link| Name::item(key, Item::Old { inode: old.inode, link });
        for link in 0..2 {
            let from = Name::item(key, Item::Pin(old));
            unless_missing(unless_there(core.run(Op::Link { from, to: kept(link) }).await))?;
        }
        self.make_alias(state).await?;
        let swap = Name::item(key, Item::Swap(pin));
        unless_missing(
            core.run(Op::Replace { swap, old: kept(0), path: state.path.clone() }).await,
        )?;
        unless_missing(core.run(Op::Unlink(Name::item(key, Item::Pin(old)))).await)?;
        self.sync_head().await?;
        // The old inode stays, so that its number is not used again. Its bytes go unless it has another name.
        if core.stat(kept(0)).await.is_ok_and(|stat| stat.links <= 2) {
            let _ = core.run(Op::SetLen { name: kept(0), len: 0 }).await;
        }
        self.untidy.set(true);
        Ok(())
    }

    /// Lets ranks find the state from the new inode's number.
    async fn make_alias(&self, state: &State) -> Result<()> {
        let (core, new_key) = (&self.core, FileKey(state.inode));
        let alias = Item::Alias { key: self.file.key, id: self.file.id };
        for _ in 0..4 {
            let listing = core.listing(new_key).await?;
            if listing.items.contains(&alias) {
                return Ok(());
            }
            // If the inode is still ours after the listing, what that shows belonged to a dead file.
            self.stat_main(state).await?;
            if !listing.items.is_empty() {
                core.clear(&listing).await?;
            }
            let fill = async |dir: &Name| {
                core.run(Op::Write { name: dir.join(alias), create: true, extents: Vec::new() })
                    .await
            };
            if core.place_state(new_key, &[alias], fill).await? {
                return Ok(());
            }
        }
        Err(Error::new(Errno::IO, format!("cannot clear {}", Name::state(new_key))))
    }
}
