//! Finding, reading, creating and removing a file's state directory.

use rustix::io::Errno;

use super::Core;
use super::message::File;
use super::operations::{missing_is_damage, unless_missing};
use crate::backing::{Anchor, Op, Output, Stat};
use crate::format::envelope::Enveloped;
use crate::format::frame::{Frame, Member, Pin, State, Work};
use crate::format::index::Entry;
use crate::format::layout::{FILES, LOST, Name};
use crate::format::listing::{Head, Item, Listing, Phase};
use crate::journal::StreamInfo;
use crate::{Epoch, Error, FileKey, Result};

/// Most frames fit in one read of this size.
const FIRST_READ: usize = 4096;

impl Core {
    pub(super) async fn listing(&self, key: FileKey) -> Result<Listing> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let listing = self.list(key).await?;
            if listing.is_believable(attempt) {
                return Ok(listing);
            }
        }
    }

    /// None if the file has been removed, even if another has its key by now.
    pub(super) async fn head_of(&self, file: File) -> Result<Option<Head>> {
        Ok(self.listing(file.key).await?.head().filter(|head| head.id == file.id))
    }

    async fn list(&self, key: FileKey) -> Result<Listing> {
        match self.runtime.perform(Op::List(Name::state(key))).await {
            Ok(Output::Names(names)) => Ok(Listing::parse(key, &names)),
            Ok(_) => unreachable!("see Op::List"),
            Err(error) if error.is_missing() => Ok(Listing { key, items: Vec::new() }),
            Err(error) => Err(error),
        }
    }

    /// The state of the file that has this inode number. Clears the remains of one that was removed.
    pub(super) async fn locate(&self, inode: u64) -> Result<Option<(FileKey, Head)>> {
        let listing = self.listing(FileKey(inode)).await?;
        if let Some(head) = listing.head() {
            return Ok(Some((listing.key, head)));
        }
        if let Some((key, id)) = listing.alias()
            && let Some(head) = self.head_of(File { key, id }).await?
        {
            return Ok(Some((key, head)));
        }
        if !listing.items.is_empty() {
            self.clear(&listing).await?;
        }
        Ok(None)
    }

    /// Removes the listed entries, whose names no later state will use, and the directory if it is empty.
    pub(super) async fn clear(&self, listing: &Listing) -> Result<()> {
        for item in &listing.items {
            unless_missing(self.run(Op::Unlink(Name::item(listing.key, *item))).await)?;
        }
        let _ = self.run(Op::RemoveDir(Name::state(listing.key))).await;
        Ok(())
    }

    /// Removes a file's state, and says so, if `head` is still its head. This needs no free space. With
    /// `keep_index`, the index goes to `lost+found`.
    pub(super) async fn remove_state(
        &self,
        key: FileKey,
        head: Head,
        keep_index: bool,
    ) -> Result<bool> {
        let mut listing = self.listing(key).await?;
        let from = Name::item(key, Item::Head(head));
        let to = Name::top(LOST).join(format_args!("index.{}", head.id));
        match self.run(if keep_index { Op::Rename { from, to } } else { Op::Unlink(from) }).await {
            // NFS may say so of a removal that happened.
            Err(error) if error.is_missing() => {
                listing = self.listing(key).await?;
                // An alias is that of another file, which has moved to this inode number since.
                if listing.head().is_some() || listing.alias().is_some() {
                    return Ok(false);
                }
                return self.clear(&listing).await.map(|()| false);
            }
            removed => removed?,
        }
        listing.items.retain(|item| !matches!(item, Item::Head(_)));
        self.clear(&listing).await?;
        Ok(true)
    }

    pub(super) async fn read_frame(&self, key: FileKey, head: Head) -> Result<Frame> {
        let frame = if head.phase == Phase::Resting {
            let (entry, len) =
                self.read_enveloped(Name::item(key, Item::Head(head)), head.at).await?;
            let Entry::Snapshot(state) = entry else {
                return Err(Error::damaged("the index lacks its snapshot"));
            };
            let state = State { index_len: head.at + len as u64, ..state };
            Frame { state, parent: head.rank, work: Work::None, index: None, writers: Vec::new() }
        } else {
            self.read_enveloped::<Frame>(Name::stage(head.rank), head.at).await?.0
        };
        if (frame.state.id, frame.state.epoch) != (head.id, head.epoch) {
            return Err(Error::damaged("the head names the frame of another epoch"));
        }
        Ok(frame)
    }

    async fn read_enveloped<T: Enveloped>(&self, name: Name, at: u64) -> Result<(T, usize)> {
        let mut bytes = self.read(name.clone(), at, FIRST_READ).await.map_err(missing_is_damage)?;
        let len = T::encoded_len(&bytes)?;
        if len > bytes.len() {
            bytes = self.read(name, at, len).await.map_err(missing_is_damage)?;
        }
        Ok((T::decode(&bytes)?, len))
    }

    /// Prepares a state directory with `fill`, and renames it into place. `items` are what it makes.
    /// Says whether that is known to have worked: if not, there may be a state there now.
    pub(super) async fn place_state(
        &self,
        key: FileKey,
        items: &[Item],
        fill: impl AsyncFnOnce(&Name) -> Result<()>,
    ) -> Result<bool> {
        let temp = Name::temp(self.me, self.runtime.serial());
        let placed = async {
            self.run(Op::MakeDir(temp.clone())).await?;
            fill(&temp).await?;
            self.run(Op::SyncDir(temp.clone())).await?;
            self.run(Op::Rename { from: temp.clone(), to: Name::state(key) }).await?;
            self.run(Op::SyncDir(Name::top(FILES))).await
        };
        let Err(error) = placed.await else { return Ok(true) };
        for item in items {
            let _ = self.run(Op::Unlink(temp.join(item))).await;
        }
        let _ = self.run(Op::RemoveDir(temp)).await;
        // NFS may report a rename that happened as one whose source is missing. The caller looks again.
        if matches!(error.errno(), Errno::EXIST | Errno::NOTEMPTY) || error.is_missing() {
            Ok(false)
        } else {
            Err(error)
        }
    }

    /// Gives a file its first state: at rest, with `stream` as its one member. Gives the file's length,
    /// or None if another rank was first.
    pub(super) async fn create_state(
        &self,
        anchor: &Anchor,
        stream: &StreamInfo,
    ) -> Result<Option<u64>> {
        let epoch = Epoch::default();
        let pin = Pin { inode: anchor.inode, epoch, nonce: self.runtime.random() };
        let head = Item::Head(Head {
            id: stream.file,
            epoch,
            rank: self.me,
            at: 0,
            phase: Phase::Resting,
        });
        let mut len = 0;
        let fill = async |dir: &Name| {
            len = self.pin(anchor, dir.join(Item::Pin(pin))).await?.size;
            let snapshot = Entry::Snapshot(State {
                id: stream.file,
                epoch,
                inode: anchor.inode,
                birth: anchor.birth,
                path: anchor.path.clone(),
                pin: Some(pin),
                len,
                index_len: 0,
                indexed: false,
                members: vec![Member::new(stream.id)],
                unconfirmed: Vec::new(),
                edits: Vec::new(),
            });
            self.run(Op::Write {
                name: dir.join(head),
                create: true,
                extents: vec![(0, snapshot.encode().into())],
            })
            .await
        };
        Ok(self.place_state(stream.key, &[head, Item::Pin(pin)], fill).await?.then_some(len))
    }

    /// Fails with `ENXIO` if the file has lost its last name, and so can get no other.
    pub(super) async fn pin(&self, anchor: &Anchor, to: Name) -> Result<Stat> {
        match self.run(Op::Pin { anchor: anchor.clone(), to: to.clone() }).await {
            Err(error) if error.is_missing() => Err(Error::new(Errno::NXIO, error.to_string())),
            Err(error) if error.errno() != Errno::EXIST => Err(error),
            _ => self.stat(to).await,
        }
    }
}
