//! A main file, as its owner reaches it: through the pin. It can be moved to a fresh inode, out of the reach
//! of ranks that may wake up and write to the old one.

use bytes::Bytes;
use rustix::io::Errno;

use crate::env::Env;
use crate::error::Kind;
use crate::format::frame::{Block, Pin, State, Work};
use crate::format::layout::{Name, is_leftover};
use crate::format::listing::Item;
use crate::report::Incident;
use crate::store::{Disk, Known, Op, Output, Stat};
use crate::{Date, Error, File, FileKey, Result};

/// Blocks in one step of a copy. Other ranks would take one long step for a stall.
const BLOCKS_PER_STEP: u64 = 4;

fn is_hidden(path: &[u8]) -> bool {
    path.rsplit(|byte| *byte == b'/').next().is_some_and(is_leftover)
}

pub struct MainFile<'a> {
    env: &'a Env,
    file: File,
}

impl<'a> MainFile<'a> {
    pub fn new(env: &'a Env, file: File) -> Self {
        Self { env, file }
    }

    pub fn name(&self, state: &State) -> Result<Name> {
        Ok(Name::item(self.file.key, Item::Pin(state.required_pin()?)))
    }

    pub async fn stat(&self, state: &State) -> Result<Stat> {
        let name = self.name(state)?;
        let stat = self.env.disk.store().stat(&name).await?.required(&name)?;
        if stat.inode != state.inode {
            return Err(Error::damaged("the pin is a copy of the file, not a link to it"));
        }
        Ok(stat)
    }

    /// Only the file's user may do this.
    pub async fn set_date(&self, state: &State, date: Date) -> Result<()> {
        let name = self.name(state)?;
        self.env
            .disk
            .store()
            .on(&name, Op::Date(name.clone(), date))
            .await?
            .required(&name)
            .map(drop)
    }

    /// What is in a block's place.
    pub async fn read(&self, state: &State, block: &Block) -> Result<Bytes> {
        let name = self.name(state)?;
        self.env.disk.store().read(&name, block.offset, block.len as usize).await?.required(&name)
    }

    /// A name under which a client has hidden the file does not count.
    async fn find_name(&self, inode: u64, path: &[u8]) -> Result<Option<Vec<u8>>> {
        let found = self.env.disk.perform(Op::Find { inode, path: path.to_vec() }).await?.path();
        Ok(found.filter(|path| !is_hidden(path)))
    }

    /// Finds the file's name before a move is decided, starting from `hint` if there is one.
    pub async fn update_path(&self, state: &mut State, hint: Option<Vec<u8>>) -> Result<()> {
        let path = hint.unwrap_or_else(|| state.path.clone());
        let Some(found) = self.find_name(state.inode, &path).await? else {
            if self.stat(state).await?.links <= 1 {
                return Ok(());
            }
            let path = String::from_utf8_lossy(&path);
            let message =
                format!("{path:?} has left the backing, and a silent rank may still write to it");
            return Err(Error::new(Errno::XDEV, message));
        };
        state.path = found;
        Ok(())
    }

    /// Copies the first `state.len` bytes to a fresh inode, and makes `state` name it. What unconfirmed
    /// writers may write to those bytes meanwhile is what is there already.
    pub async fn prepare_move(&self, state: &mut State) -> Result<Work> {
        let (env, store, key) = (self.env, self.env.disk.store(), self.file.key);
        let (old, from, temp) = (state.required_pin()?, self.name(state)?, env.disk.temp());
        let linked = async {
            let (size, step) = (self.stat(state).await?.size, BLOCKS_PER_STEP * env.settings.block);
            for start in (0..size.min(state.len).max(1)).step_by(step as usize) {
                let end = if start + step < size.min(state.len) { start + step } else { state.len };
                store
                    .run(Op::Copy { from: from.clone(), to: temp.clone(), range: start..end })
                    .await?;
            }
            let stat = env.disk.perform(Op::Stat(temp.clone())).await?.stat();
            let pin = Pin { inode: stat.inode, epoch: state.epoch, nonce: env.runtime.random() };
            for item in [Item::Swap(pin), Item::Pin(pin)] {
                let linked = store.link(&temp, &Name::item(key, item)).await?.found();
                linked.ok_or_else(|| Error::new(Errno::IO, format!("{temp} was removed")))?;
            }
            store
                .run(Op::SyncName(Name::item(key, Item::Swap(pin))))
                .await
                .map(|()| (pin, stat.birth))
        };
        let linked = linked.await;
        let _ = store.unlink(&temp).await;
        let (pin, birth) = linked?;
        (state.inode, state.birth, state.pin) = (pin.inode, birth, Some(pin));
        state.unconfirmed.clear();
        Ok(Work::Move { old })
    }

    /// Each step is harmless when repeated. The swap link is used up by the rename, so that happens once.
    pub async fn finish_move(&self, state: &State, old: Pin) -> Result<()> {
        let (store, item) = (self.env.disk.store(), |item| Name::item(self.file.key, item));
        let (pin, kept) =
            (state.required_pin()?, |link| item(Item::Old { inode: old.inode, link }));
        for link in 0..2 {
            store.link(&item(Item::Pin(old)), &kept(link)).await?;
        }
        self.make_alias(state).await?;
        let (names, unswapped) = self.users_links(pin, old).await?;
        let found = match unswapped && names > 0 {
            true => self.find_name(old.inode, &state.path).await?,
            false => None,
        };
        let swap = item(Item::Swap(pin));
        match &found {
            Some(path) => {
                store
                    .on(
                        &swap,
                        Op::Replace { swap: swap.clone(), inode: old.inode, path: path.clone() },
                    )
                    .await?;
            }
            None if unswapped => self.place_nameless(state, &swap, names).await?,
            None => {}
        }
        for path in found.iter().filter(|path| **path != state.path).chain([&state.path]) {
            store.run(Op::Unmark { inode: pin.inode, path: path.clone() }).await?;
        }
        store.run(Op::SyncName(item(Item::Pin(pin)))).await?;
        let (left, undone) = self.users_links(pin, old).await?;
        if undone {
            let message = format!("{swap} is back, as after a crash of the backing's server");
            return Err(Error::new(Errno::IO, message).of_kind(Kind::Fault));
        }
        // The old inode stays, so that its number is not used again. Its bytes go unless it has another
        // name. If it had only one, and still has, that is either hidden or was renamed just in time.
        let unwanted = match (left, found) {
            (0, _) => true,
            (1, Some(path)) if names == 1 => {
                let hidden = self.env.disk.perform(Op::Find { inode: old.inode, path }).await;
                hidden.ok().and_then(Output::path).is_some_and(|path| is_hidden(&path))
            }
            _ => false,
        };
        if unwanted {
            let _ = store.run(Op::Trim { name: kept(0), len: 0 }).await;
        }
        let path = String::from_utf8_lossy(&state.path);
        let reason = "a silent rank may still write to the old one";
        self.env
            .report
            .note(Incident::Move, format!("{path:?} has moved to a fresh inode, since {reason}"));
        Ok(())
    }

    /// How many links the old inode has that are not ours, and whether the swap link is still there.
    /// A link that the listing shows was there before, so this never counts too few. But a crash can undo
    /// another rank's swap, and bring back both that link and the old inode's name.
    async fn users_links(&self, new: Pin, old: Pin) -> Result<(u32, bool)> {
        let (store, key) = (self.env.disk.store(), self.file.key);
        let kept = Name::item(key, Item::Old { inode: old.inode, link: 0 });
        let count = async || store.stat(&kept).await?.required(&kept).map(|stat| stat.links);
        let links = count().await?;
        let items = store.listing(key).await?.items;
        if !items.contains(&Item::Pin(new)) {
            return Err(Error::new(Errno::IO, format!("cannot list {}", Name::state(key)))
                .of_kind(Kind::Fault));
        }
        let ours = 2 + u32::from(items.contains(&Item::Pin(old)));
        let unswapped = items.contains(&Item::Swap(new));
        let links = if unswapped { links.max(count().await?) } else { links };
        Ok((links.saturating_sub(ours), unswapped))
    }

    /// Uses up the swap link when the backing has no name to replace. Only a file that was removed may
    /// be left with none, since it would then be dropped.
    async fn place_nameless(&self, state: &State, swap: &Name, names: u32) -> Result<()> {
        let store = self.env.disk.store();
        let Known::Yes(fresh) = store.stat(swap).await? else { return Ok(()) };
        // With the swap and the pin, a third link is the marker of a replacement that was cut short.
        let marked = fresh.links > 2;
        if !marked && names == 0 {
            return store.unlink(swap).await;
        }
        let reclaim = Op::Reclaim { swap: swap.clone(), path: state.path.clone() };
        if marked && !matches!(store.on(swap, reclaim).await?, Known::Yes(Output::Occupied)) {
            return Ok(());
        }
        let name =
            Name::lost(&state.path, format_args!("{:.16}.moved.{}", state.id, state.epoch.0));
        if let Known::Yes(_) =
            store.on(swap, Op::Rename { from: swap.clone(), to: name.clone() }).await?
        {
            let path = String::from_utf8_lossy(&state.path);
            let message = format!("{path:?} has no name left in the backing; it goes on as {name}");
            self.env.report.note(Incident::SetAside, &message);
            self.env.journal.losses.note(self.file.key, state.len.max(1), message);
        }
        Ok(())
    }

    /// Lets ranks find the state from the new inode's number.
    async fn make_alias(&self, state: &State) -> Result<()> {
        let (store, new_key) = (self.env.disk.store(), FileKey(state.inode));
        let alias = Item::Alias { key: self.file.key, id: self.file.id };
        for _ in 0..4 {
            let listing = store.glance(new_key).await?;
            if listing.items.contains(&alias) {
                return store.run(Op::SyncName(Name::state(new_key))).await;
            }
            // If the inode is still ours after the listing, what that shows belonged to a dead file.
            self.stat(state).await?;
            if !listing.is_empty() {
                store.clear(&listing).await?;
            }
            let fill =
                async |dir: &Name| store.run(Op::empty(dir.join(alias))).await.map(|()| None);
            if store.place_state((new_key, self.env.disk.temp()), &[alias], fill).await? {
                return Ok(());
            }
        }
        Err(Error::new(Errno::IO, format!("cannot clear {}", Name::state(new_key))))
    }
}
