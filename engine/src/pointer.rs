//! A file's shared read pointer.
//!
//! It is a name in the backing, so it needs no other rank and outlives them all. A caller gets a range
//! only after its own rename has moved the pointer over it, and is on stable storage. A failure between
//! the two can therefore drop a range, but nothing can give one out twice.

use std::ops::Range;
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::backing::{Op, Output};
use crate::format::frame::Birth;
use crate::format::layout::{Name, POINTERS};
use crate::format::listing::Listing;
use crate::format::position::Position;
use crate::{Error, FileKey, RankId, Result};

/// Lost races after which a move fails. With the pauses between them, that is about ten minutes.
const MAX_RACES: u32 = 2400;
const FIRST_PAUSE: Duration = Duration::from_micros(125);
const MAX_DOUBLINGS: u32 = 12;
/// A listing can miss a name that is being renamed.
const LISTINGS: u32 = 6;
const RENAME_TRIES: u32 = 3;

/// What a pointer needs of its driver, having no I/O and no clock of its own.
pub trait Store {
    fn perform(&self, op: Op) -> impl Future<Output = Result<Output>>;
    /// Waits for a random time of up to `limit`. An error ends the move.
    fn jitter(&self, limit: Duration) -> impl Future<Output = Result<()>>;
    fn random(&self) -> u64;
    fn rank(&self) -> RankId;
}

/// The pointer of one file, which need not have been appended to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    pub key: FileKey,
    birth: Birth,
}

/// A range that the pointer has passed, but could still return to after a crash.
#[must_use]
pub struct Claim {
    /// See [`Pointer::era`].
    pub era: u32,
    range: Range<u64>,
    unsynced: Vec<Name>,
}

impl Claim {
    pub async fn confirm(self, store: &impl Store) -> Result<Range<u64>> {
        for dir in self.unsynced {
            store.perform(Op::SyncDir(dir)).await?;
        }
        Ok(self.range)
    }
}

impl Pointer {
    /// `listing` is of the file's state. A file keeps its pointer when it moves to a fresh inode.
    pub fn of(inode: u64, birth: Birth, listing: &Listing) -> Self {
        match listing.head() {
            Some(_) if listing.key.0 != inode => Self { key: listing.key, birth: Birth::Unknown },
            _ => Self { key: FileKey(inode), birth },
        }
    }

    fn dir(&self) -> Name {
        Name::pointer(self.key)
    }

    async fn read(&self, store: &impl Store) -> Result<Option<Position>> {
        for _ in 0..LISTINGS {
            let names = match store.perform(Op::List(self.dir())).await {
                Ok(Output::Names(names)) => names,
                Ok(_) => unreachable!("see Op::List"),
                Err(error) if error.is_missing() => break,
                Err(error) => return Err(error),
            };
            let positions = names.iter().map(|name| Position::parse(name));
            let positions = positions.collect::<Result<Vec<_>>>()?;
            if let Some(latest) = positions.into_iter().max_by_key(|position| position.serial) {
                return Ok(Some(latest));
            }
        }
        Ok(None)
    }

    /// An earlier file with the same inode number may have left its pointer.
    fn offset_in(&self, position: &Position) -> u64 {
        if position.birth.contradicts(self.birth) { 0 } else { position.offset }
    }

    pub async fn offset(&self, store: &impl Store) -> Result<u64> {
        Ok(self.read(store).await?.map_or(0, |position| self.offset_in(&position)))
    }

    /// A number that changes when the file is cut short. None if the pointer is gone, or was never used.
    pub async fn era(&self, store: &impl Store) -> Result<Option<u32>> {
        Ok(self.read(store).await?.map(|position| position.era))
    }

    /// The era, of a pointer that is made if need be.
    pub async fn establish(&self, store: &impl Store) -> Result<u32> {
        Ok(self.update(store, async |position| Ok(position.serial == 1)).await?.1.era)
    }

    /// Moves the pointer to where `end` says, given where it is and its era. `end` must judge by the
    /// file as it is in that era.
    pub async fn claim(
        &self,
        store: &impl Store,
        mut end: impl AsyncFnMut(u64, u32) -> Result<u64>,
    ) -> Result<Claim> {
        let moved = self.update(store, async |position| {
            let start = position.offset;
            position.offset = end(start, position.era).await?;
            Ok(position.offset != start)
        });
        let (start, position, moved) = moved.await?;
        let mut unsynced = Vec::from_iter(moved.then(|| self.dir()));
        // Whoever made the directory, it must not be lost with ranges that were given out.
        unsynced.extend((moved && start == 0).then(|| Name::top(POINTERS)));
        Ok(Claim { era: position.era, range: start..position.offset, unsynced })
    }

    pub async fn seek(&self, store: &impl Store, offset: u64) -> Result<()> {
        self.claim(store, async |_, _| Ok(offset)).await?.confirm(store).await.map(drop)
    }

    /// Follows a truncation, which also voids the moves that were planned on the old contents.
    pub async fn truncated(&self, store: &impl Store, len: u64) -> Result<()> {
        let pull_back = async |position: &mut Position| {
            (position.offset, position.era) =
                (position.offset.min(len), position.era.wrapping_add(1));
            Ok(true)
        };
        self.update(store, pull_back).await?;
        store.perform(Op::SyncDir(self.dir())).await.map(drop)
    }

    /// The rank at which ordered reads meet. It becomes this one if the last is not `usable`.
    pub async fn host(
        &self,
        store: &impl Store,
        usable: impl AsyncFn(RankId) -> bool,
    ) -> Result<RankId> {
        let choose = async |position: &mut Position| {
            let stays = position.serial > 1 && usable(position.host).await;
            position.host = if stays { position.host } else { store.rank() };
            Ok(!stays)
        };
        Ok(self.update(store, choose).await?.1.host)
    }

    /// Removes the pointer of a file that is gone, unless it is a later file's by now.
    pub async fn remove(&self, store: &impl Store) -> Result<()> {
        let position = self.read(store).await?;
        if let Some(position) = position.filter(|found| !found.birth.contradicts(self.birth)) {
            store.perform(Op::Unlink(self.dir().join(position))).await?;
            store.perform(Op::RemoveDir(self.dir())).await?;
        }
        Ok(())
    }

    /// `change` says whether it wants its position stored. Gives the offset before, the position after,
    /// and that wish.
    async fn update(
        &self,
        store: &impl Store,
        mut change: impl AsyncFnMut(&mut Position) -> Result<bool>,
    ) -> Result<(u64, Position, bool)> {
        for races in 0..MAX_RACES {
            if races > 1 {
                store.jitter(FIRST_PAUSE * (1 << races.min(MAX_DOUBLINGS))).await?;
            }
            let found = self.read(store).await?;
            let old = found.clone().unwrap_or_else(|| Position {
                serial: 0,
                offset: 0,
                birth: self.birth,
                era: store.random() as u32,
                host: store.rank(),
                moves: vec![store.random()],
            });
            let start = self.offset_in(&old);
            let mut new = Position { offset: start, ..old.next(store.random()) };
            if self.birth != Birth::Unknown {
                new.birth = self.birth;
            }
            if !change(&mut new).await? {
                return Ok((start, new, false));
            }
            // A first name is placed with nothing taken, so the file is looked at again after it exists.
            if found.is_none() {
                self.create(store, &old).await?;
            } else if self.swap(store, &old, &new).await? {
                return Ok((start, new, true));
            }
        }
        Err(Error::new(Errno::BUSY, "other callers keep moving the shared pointer first"))
    }

    /// Does nothing if another rank was first.
    async fn create(&self, store: &impl Store, first: &Position) -> Result<()> {
        let temp = Name::temp(store.rank(), store.random());
        let name = temp.join(first);
        let placed = async {
            store.perform(Op::MakeDir(temp.clone())).await?;
            store
                .perform(Op::Write { name: name.clone(), create: true, extents: Vec::new() })
                .await?;
            store.perform(Op::Rename { from: temp.clone(), to: self.dir() }).await
        };
        let Err(error) = placed.await else { return Ok(()) };
        let _ = store.perform(Op::Unlink(name)).await;
        let _ = store.perform(Op::RemoveDir(temp)).await;
        let beaten = matches!(error.errno(), Errno::EXIST | Errno::NOTEMPTY);
        if beaten || self.read(store).await?.is_some() { Ok(()) } else { Err(error) }
    }

    /// Says whether the move is known to have been made. NFS can report failure for one that was.
    async fn swap(&self, store: &impl Store, old: &Position, new: &Position) -> Result<bool> {
        let mut tries = 0;
        loop {
            let rename = Op::Rename { from: self.dir().join(old), to: self.dir().join(new) };
            let Err(error) = store.perform(rename).await else { return Ok(true) };
            tries += 1;
            match self.read(store).await? {
                Some(now) if now == *old && tries < RENAME_TRIES => {}
                Some(now) if now == *old => return Err(error),
                now => return Ok(now.is_some_and(|now| now.follows(new))),
            }
        }
    }
}
