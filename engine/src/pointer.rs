//! A file's shared read pointer.
//!
//! It is a name in the backing, so it needs no other rank and outlives them all. A caller gets a range
//! only after its own rename has moved the pointer over it, and is on stable storage. A failure between
//! the two can therefore drop a range, but nothing can give one out twice.

use std::ops::Range;
use std::time::Duration;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::format::envelope::Enveloped;
use crate::format::frame::Birth;
use crate::format::label::Label;
use crate::format::layout::{Name, is_leftover};
use crate::format::listing::Listing;
use crate::format::position::Position;
use crate::store::{Disk, Known, Op, Store};
use crate::{Error, FileKey, RankId, Result, Stamp};

/// Lost races after which a move fails. With the pauses between them, that is about ten minutes.
const MAX_RACES: u32 = 2400;
const FIRST_PAUSE: Duration = Duration::from_micros(125);
const MAX_DOUBLINGS: u32 = 12;
/// A listing can miss a name that is being renamed.
const LISTINGS: u32 = 6;
const RENAME_TRIES: u32 = 3;
/// No client gives up on a reply, and sends its request again, in less than this.
const RESEND_TIME: Duration = Duration::from_millis(500);

/// What a pointer needs of its driver, having no I/O and no clock of its own.
pub trait Driver: Disk {
    /// Waits for a random time of up to `limit`. An error ends the move.
    fn jitter(&self, limit: Duration) -> impl Future<Output = Result<()>>;
    fn random(&self) -> u64;
    fn rank(&self) -> RankId;
    /// The time. None if the backing's client never has a rename carried out twice.
    fn resend_clock(&self) -> Option<Stamp>;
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
    unsynced: Option<Name>,
}

impl Claim {
    pub async fn confirm(self, driver: &impl Driver) -> Result<Range<u64>> {
        if let Some(dir) = self.unsynced {
            driver.perform(Op::SyncDir(dir)).await?;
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

    async fn read(&self, driver: &impl Driver) -> Result<Option<Position>> {
        for _ in 0..LISTINGS {
            let Known::Yes(names) = Store(driver).list(&self.dir()).await? else { break };
            let names = names.iter().filter(|name| !is_leftover(name.as_bytes()));
            let positions = names.map(|name| Position::parse(name));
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

    pub async fn offset(&self, driver: &impl Driver) -> Result<u64> {
        Ok(self.read(driver).await?.map_or(0, |position| self.offset_in(&position)))
    }

    /// A number that changes when the file is cut short. None if the pointer is gone, or was never used.
    pub async fn era(&self, driver: &impl Driver) -> Result<Option<u32>> {
        Ok(self.read(driver).await?.map(|position| position.era))
    }

    /// The era, of a pointer that is made if need be.
    pub async fn establish(&self, driver: &impl Driver) -> Result<u32> {
        Ok(self.update(driver, async |position| Ok(position.serial == 1)).await?.1.era)
    }

    /// Moves the pointer to where `end` says, given where it is and its era. `end` must judge by the
    /// file as it is in that era.
    pub async fn claim(
        &self,
        driver: &impl Driver,
        mut end: impl AsyncFnMut(u64, u32) -> Result<u64>,
    ) -> Result<Claim> {
        let moved = self.update(driver, async |position| {
            let start = position.offset;
            position.offset = end(start, position.era).await?;
            Ok(position.offset != start)
        });
        let (start, position, moved) = moved.await?;
        Ok(Claim {
            era: position.era,
            range: start..position.offset,
            unsynced: moved.then(|| self.dir()),
        })
    }

    pub async fn seek(&self, driver: &impl Driver, offset: u64) -> Result<()> {
        self.claim(driver, async |_, _| Ok(offset)).await?.confirm(driver).await.map(drop)
    }

    /// Follows a truncation, which also voids the moves that were planned on the old contents.
    pub async fn truncated(&self, driver: &impl Driver, len: u64) -> Result<()> {
        let pull_back = async |position: &mut Position| {
            (position.offset, position.era) =
                (position.offset.min(len), position.era.wrapping_add(1));
            Ok(true)
        };
        self.update(driver, pull_back).await?;
        driver.perform(Op::SyncDir(self.dir())).await.map(drop)
    }

    /// The rank at which ordered reads meet. It becomes this one if the last is not `usable`.
    pub async fn coordinator(
        &self,
        driver: &impl Driver,
        usable: impl AsyncFn(RankId) -> bool,
    ) -> Result<RankId> {
        let choose = async |position: &mut Position| {
            let stays = position.serial > 1 && usable(position.host).await;
            position.host = if stays { position.host } else { driver.rank() };
            Ok(!stays)
        };
        Ok(self.update(driver, choose).await?.1.host)
    }

    /// Stores a label, and says whether there was a pointer for it. It fails if that moves meanwhile.
    pub async fn label(&self, driver: &impl Driver, label: &Label) -> Result<bool> {
        let Some(position) = self.read(driver).await? else { return Ok(false) };
        let (name, bytes) = (self.dir().join(position), label.encode());
        let stored = Op::Read { name: name.clone(), offset: 0, len: bytes.len() };
        if driver.perform(stored).await?.bytes() != bytes {
            driver.perform(Op::write(name, 0, bytes)).await?;
        }
        Ok(true)
    }

    /// Removes the pointer of a file that is gone, unless it is a later file's by now.
    pub async fn remove(&self, driver: &impl Driver) -> Result<()> {
        let position = self.read(driver).await?;
        if let Some(position) = position.filter(|found| !found.birth.contradicts(self.birth)) {
            driver.perform(Op::Unlink(self.dir().join(position))).await?;
            driver.perform(Op::RemoveDir(self.dir())).await?;
        }
        Ok(())
    }

    /// `change` says whether it wants its position stored. Gives the offset before, the position after,
    /// and that wish.
    async fn update(
        &self,
        driver: &impl Driver,
        mut change: impl AsyncFnMut(&mut Position) -> Result<bool>,
    ) -> Result<(u64, Position, bool)> {
        for races in 0..MAX_RACES {
            if races > 1 {
                driver.jitter(FIRST_PAUSE * (1 << races.min(MAX_DOUBLINGS))).await?;
            }
            let found = self.read(driver).await?;
            let old = found.clone().unwrap_or_else(|| Position {
                serial: 0,
                offset: 0,
                birth: self.birth,
                era: driver.random() as u32,
                host: driver.rank(),
                moves: vec![driver.random()],
            });
            let start = self.offset_in(&old);
            let mut new = Position { offset: start, ..old.next(driver.random()) };
            if self.birth != Birth::Unknown {
                new.birth = self.birth;
            }
            if !change(&mut new).await? {
                return Ok((start, new, false));
            }
            // A first name is placed with nothing taken, so the file is looked at again after it exists.
            if found.is_none() {
                self.create(driver, &old).await?;
            } else if self.swap(driver, &old, &new).await? {
                return Ok((start, new, true));
            }
        }
        Err(Error::new(Errno::BUSY, "other callers keep moving the shared pointer first"))
    }

    /// Does nothing if another rank was first.
    async fn create(&self, driver: &impl Driver, first: &Position) -> Result<()> {
        let temp = Name::temp(driver.rank(), driver.random());
        let name = temp.join(first);
        let placed = async {
            driver.perform(Op::MakeDir(temp.clone())).await?;
            driver.perform(Op::empty(name.clone())).await?;
            driver.perform(Op::Rename { from: temp.clone(), to: self.dir() }).await
        };
        let Err(error) = placed.await else { return Ok(()) };
        let _ = driver.perform(Op::Unlink(name)).await;
        let _ = driver.perform(Op::RemoveDir(temp)).await;
        let beaten = matches!(error.errno(), Errno::EXIST | Errno::NOTEMPTY);
        if beaten || self.read(driver).await?.is_some() { Ok(()) } else { Err(error) }
    }

    /// Says whether the move was made. NFS can report failure for one that was. If the pointer has moved
    /// on too far to tell, only a prompt "no such name" is believed, as every lost race gives that.
    async fn swap(&self, driver: &impl Driver, old: &Position, new: &Position) -> Result<bool> {
        let (started, mut tries, mut doubt) = (driver.resend_clock(), 0, false);
        loop {
            let rename = Op::Rename { from: self.dir().join(old), to: self.dir().join(new) };
            let Err(error) = driver.perform(rename).await else { return Ok(true) };
            (tries, doubt) = (tries + 1, doubt || !error.is_missing());
            match self.read(driver).await? {
                Some(now) if now == *old && tries < RENAME_TRIES => {}
                Some(now) if now == *old => return Err(error),
                None => return Ok(false),
                Some(now) => {
                    let spent =
                        driver.resend_clock().zip(started).map(|(now, then)| now.since(then));
                    let drops = new.offset > old.offset && (doubt || spent > Some(RESEND_TIME));
                    return match now.follows(new) {
                        Some(made) => Ok(made),
                        None if !drops => Ok(false),
                        None => Err(Error::new(
                            Errno::IO,
                            format!("cannot tell whether the shared pointer has moved: {error}"),
                        )),
                    };
                }
            }
        }
    }
}
