//! Finding, reading, placing and removing a file's state directory, and swapping its head.

use futures::future::{OptionFuture, join};
use rustix::io::Errno;

use super::{Disk, Known, Op, Proof, Store};
use crate::format::envelope::Enveloped;
use crate::format::frame::{Frame, State, Work};
use crate::format::index::Entry;
use crate::format::layout::{FILES, LOST, Name};
use crate::format::listing::{Head, Item, Listing, Phase};
use crate::{Error, File, FileKey, Result};

/// Most frames fit in one read of this size.
const FIRST_READ: usize = 4096;
/// A listing can miss a head that is being renamed, so it takes this many in a row to show there is none.
const HEADLESS_LISTINGS: u32 = 6;

/// How a compare-and-swap went. Its third value is the `Err` of the call: it may yet take effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swap {
    Won,
    /// The head is another by now. A swap that was made and then overtaken may look like this too.
    Lost,
}

fn is_headless(listing: &Listing) -> bool {
    listing.head().is_none() && listing.alias().is_none()
}

impl<D: Disk> Store<'_, D> {
    /// Lists with `once`, until that shows a head or has often failed to. None if it finds no directory.
    async fn steady(
        &self,
        key: FileKey,
        once: impl AsyncFn(&Name) -> Result<Option<Vec<String>>>,
    ) -> Result<Listing> {
        let mut tries = 1..HEADLESS_LISTINGS;
        loop {
            let names = once(&Name::state(key)).await?;
            let listing = Listing::parse(key, names.as_deref().unwrap_or_default());
            if names.is_none() || !is_headless(&listing) || tries.next().is_none() {
                return Ok(listing);
            }
        }
    }

    /// What a listing shows is true, but an empty one proves nothing. It will do for a caller that goes
    /// on to a compare-and-swap, or asks again.
    pub async fn glance(&self, key: FileKey) -> Result<Listing> {
        self.steady(key, async |dir| match self.0.perform(Op::List(dir.clone())).await {
            Err(error) if error.is_missing() => Ok(None),
            listed => listed.map(|output| Some(output.names())),
        })
        .await
    }

    /// See [`Store::peek`].
    pub async fn listing(&self, key: FileKey) -> Result<Listing> {
        self.steady(key, async |dir| self.peek(dir).await).await
    }

    async fn proven(&self, key: FileKey) -> Result<Listing> {
        self.steady(key, async |dir| Ok(self.list(dir).await?.found())).await
    }

    /// The state directory of the file that has this inode number, following a move.
    pub async fn look(&self, inode: u64) -> Result<Listing> {
        self.follow(self.listing(FileKey(inode)).await?).await
    }

    /// The same, with a proof if it is empty.
    pub async fn look_hard(&self, inode: u64) -> Result<Listing> {
        self.follow(self.proven(FileKey(inode)).await?).await
    }

    async fn follow(&self, listing: Listing) -> Result<Listing> {
        let Some((key, id)) = listing.alias() else { return Ok(listing) };
        let target = self.proven(key).await?;
        Ok(if target.head().is_some_and(|head| head.id == id) { target } else { listing })
    }

    /// `No` if the file's state has been removed, even if another file has its key by now.
    pub async fn head(&self, File { key, id }: File) -> Result<Known<Head>> {
        let head = self.proven(key).await?.head().filter(|head| head.id == id);
        Ok(head.map_or(Known::No(Proof(())), Known::Yes))
    }

    /// The state of the file that has this inode number.
    pub async fn locate(&self, inode: u64) -> Result<Known<(File, Head)>> {
        let found = self.clear_if_dead(self.proven(FileKey(inode)).await?).await?;
        Ok(found.map_or(Known::No(Proof(())), Known::Yes))
    }

    /// The same, for a caller that will place a state if it finds none. That fails if there is one.
    pub async fn locate_to_place(&self, inode: u64) -> Result<Option<(File, Head)>> {
        self.clear_if_dead(self.glance(FileKey(inode)).await?).await
    }

    /// Gives the head that a listing leads to, or else clears the remains that it shows.
    async fn clear_if_dead(&self, listing: Listing) -> Result<Option<(File, Head)>> {
        let listing = self.follow(listing).await?;
        if listing.head().is_none() && !listing.is_empty() {
            self.clear(&listing).await?;
        }
        Ok(listing.file().zip(listing.head()))
    }

    /// Removes the listed entries, whose names no later state will use, and the directory if it is empty.
    pub async fn clear(&self, listing: &Listing) -> Result<()> {
        let dir = Name::state(listing.key);
        // Otherwise a crash could bring the head back without its pin.
        if let Some(pin) = listing.pin().map(|pin| dir.join(Item::Pin(pin))) {
            self.on(&pin, Op::SyncName(pin.clone())).await?;
        }
        let items = listing.items.iter().map(|item| dir.join(item));
        for name in items.chain(listing.leftovers.iter().map(|name| dir.join(name))) {
            self.unlink(&name).await?;
        }
        // An empty one is as good as none.
        let _ = self.run(Op::RemoveDir(dir)).await;
        Ok(())
    }

    pub async fn swap_head(&self, key: FileKey, old: Head, new: Head) -> Result<Swap> {
        let (from, to) = (Name::item(key, Item::Head(old)), Name::item(key, Item::Head(new)));
        let Err(error) = self.run(Op::Rename { from, to }).await else { return Ok(Swap::Won) };
        match self.listing(key).await?.head() {
            Some(head) if head == new => Ok(Swap::Won),
            Some(head) if head == old => Err(error),
            _ => Ok(Swap::Lost),
        }
    }

    /// Removes a file's state, if `head` is still its head. This needs no free space. With `keep_index`,
    /// the index goes to `lost+found`.
    pub async fn remove_state(
        &self,
        key: FileKey,
        head: Head,
        keep_index: bool,
    ) -> Result<Option<Proof>> {
        let mut listing = self.listing(key).await?;
        let from = Name::item(key, Item::Head(head));
        let to = Name::top(LOST).join(format_args!("index.{}", head.id));
        if let Err(error) =
            self.run(if keep_index { Op::Rename { from, to } } else { Op::Unlink(from) }).await
        {
            let listing = self.listing(key).await?;
            if listing.head() == Some(head) {
                return Err(error);
            }
            // An alias is that of another file, which has moved to this inode number since.
            if is_headless(&listing) {
                self.clear(&listing).await?;
            }
            return Ok(None);
        }
        listing.items.retain(|item| !matches!(item, Item::Head(_)));
        self.clear(&listing).await?;
        Ok(Some(Proof(())))
    }

    pub async fn read_frame(&self, key: FileKey, head: Head) -> Result<Frame> {
        let frame = if head.phase == Phase::Resting {
            let (entry, len) =
                self.read_enveloped(&Name::item(key, Item::Head(head)), head.at).await?;
            let Entry::Snapshot(state) = entry else {
                return Err(Error::damaged("the index lacks its snapshot"));
            };
            let state = State { index_len: head.at + len as u64, ..state };
            Frame { state, parent: head.rank, work: Work::None, index: None, writers: Vec::new() }
        } else {
            self.read_enveloped::<Frame>(&Name::stage(head.rank), head.at).await?.0
        };
        if (frame.state.id, frame.state.epoch) != (head.id, head.epoch) {
            return Err(Error::damaged("the head names the frame of another epoch"));
        }
        Ok(frame)
    }

    async fn read_enveloped<T: Enveloped>(&self, name: &Name, at: u64) -> Result<(T, usize)> {
        let mut bytes = self.read(name, at, FIRST_READ).await?.required(name)?;
        let len = T::encoded_len(&bytes)?;
        if len > bytes.len() {
            bytes = self.read(name, at, len).await?.required(name)?;
        }
        Ok((T::decode(&bytes)?, len))
    }

    /// Prepares a state directory as `temp` with `fill`, and renames it into place. `items` are what it
    /// makes. It may leave a write to one of them, which is then synced side by side with their names.
    ///
    /// Says whether that is known to have worked: if not, there is a state there now.
    pub async fn place_state(
        &self,
        (key, temp): (FileKey, Name),
        items: &[Item],
        fill: impl AsyncFnOnce(&Name) -> Result<Option<Op>>,
    ) -> Result<bool> {
        let placed = async {
            self.run(Op::MakeDir(temp.clone())).await?;
            let write = OptionFuture::from(fill(&temp).await?.map(|write| self.run(write)));
            let (written, named) = join(write, self.run(Op::SyncName(temp.join(items[0])))).await;
            written.transpose().and(named)?;
            self.run(Op::Rename { from: temp.clone(), to: Name::state(key) }).await?;
            self.run(Op::SyncName(Name::state(key))).await
        };
        let Err(error) = placed.await else { return Ok(true) };
        for item in items {
            let _ = self.run(Op::Unlink(temp.join(item))).await;
        }
        let _ = self.run(Op::RemoveDir(temp)).await;
        if !self.glance(key).await?.is_empty() {
            return Ok(false);
        }
        if !matches!(error.errno(), Errno::EXIST | Errno::NOTEMPTY) {
            return Err(error);
        }
        // The state that was in the way has gone again, or this client goes on missing it.
        let _ = self.run(Op::Touch(Name::top(FILES))).await;
        Ok(false)
    }
}
