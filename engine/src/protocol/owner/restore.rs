//! Gives a file a new index, when its own was deleted from outside while this rank was its owner.

use super::Owner;
use crate::backing::Op;
use crate::format::envelope::Enveloped;
use crate::format::frame::{Pin, State, Work};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item, Phase};
use crate::{Error, Result};

impl Owner {
    /// The members keep their streams and marks, so their records go on reaching the main file. If this
    /// cannot be done, they find the state gone, and save their records in `lost+found`.
    pub(super) async fn restore_if_headless(&self) {
        if let Err(error) = self.restore().await {
            self.core.report(&error);
        }
    }

    async fn restore(&self) -> Result<()> {
        let (core, key, old) = (&self.core, self.file.key, self.frame());
        let decided_here = self.hold.borrow().is_some();
        let Some(old_pin) = old.state.pin.filter(|_| decided_here) else { return Ok(()) };
        let store = core.store();
        let listing = store.glance(key).await?;
        // A state that a rank removes loses its pin too.
        let headless = listing.head().is_none() && listing.items.contains(&Item::Pin(old_pin));
        if !headless || old.state.members.is_empty() || !self.is_as_decided().await? {
            return Ok(());
        }
        let next = self.propose().state;
        let pin = Pin { epoch: next.epoch, nonce: core.runtime.random(), ..old_pin };
        let state = State { pin: Some(pin), index_len: 0, indexed: false, ..next };
        let head =
            Head { id: state.id, epoch: state.epoch, rank: core.me, at: 0, phase: Phase::Resting };
        let mut links = vec![(Item::Pin(old_pin), Item::Pin(pin))];
        let kept = listing.items.iter().filter(|item| matches!(item, Item::Old { .. }));
        links.extend(kept.map(|item| (*item, *item)));
        let items: Vec<_> = links.iter().map(|(_, item)| *item).chain([Item::Head(head)]).collect();
        // Placing a whole directory, unlike adding a head to the old one, can succeed for one rank only.
        let fill = async |dir: &Name| {
            for (from, to) in links {
                store.run(Op::Link { from: Name::item(key, from), to: dir.join(to) }).await?;
            }
            let extents = vec![(0, Entry::Snapshot(state).encode().into())];
            store
                .run(Op::Write { name: dir.join(Item::Head(head)), create: true, extents })
                .await?;
            store.clear(&listing).await
        };
        if store.place_state((key, core.temp()), &items, fill).await? {
            let path = String::from_utf8_lossy(&old.state.path);
            core.report(&Error::damaged(format!(
                "the index of {path:?} was deleted; a new one starts at byte {}",
                old.state.len
            )));
        }
        Ok(())
    }

    /// Whether the main file has a name, and is just as this rank's last epoch should leave it.
    async fn is_as_decided(&self) -> Result<bool> {
        let frame = self.frame();
        let stat = self.stat_main(&frame.state).await?;
        if stat.links <= 1 || stat.size != frame.state.len {
            return Ok(false);
        }
        let blocks = match &frame.work {
            _ if self.head.get().is_finished() => &[],
            Work::None => &[],
            Work::Append(blocks) | Work::AppendRanges { blocks, .. } => &blocks[..],
            Work::Overwrite(_) | Work::Truncate | Work::Move { .. } => return Ok(false),
        };
        let name = self.main_file(&frame.state)?;
        for block in blocks {
            let bytes = self
                .core
                .store()
                .read(&name, block.offset, block.len as usize)
                .await?
                .required(&name)?;
            if !block.matches(&bytes) {
                return Ok(false);
            }
            // After a failed sync they may be in a cache only.
            let Some(hold) = self.hold.borrow().clone() else { return Ok(false) };
            let extents = vec![(block.offset, bytes)];
            let write = Op::Write { name: name.clone(), create: false, extents };
            self.core.write_under(&hold, write).await?;
        }
        Ok(true)
    }
}
