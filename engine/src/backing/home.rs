//! Notes which directory `.plait` was when its filesystem was checked, so that a copy of it is known for one.

use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, OFlags, StatxFlags};
use serde::{Deserialize, Serialize};

use super::root::{DESCRIPTION, Description, write_new};
use super::{Backing, fitness, random_bytes, time_of_birth};
use crate::format::layout::{COPIED, Name, STATE_DIR};
use crate::{BackingId, Context, RankId, Result};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Home {
    inode: u64,
    /// Some clients are not told.
    born: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    AtHome,
    /// Release 1 made it, or a purge has taken its description.
    Unchecked,
    Copied,
}

impl Home {
    pub fn of(state: impl AsFd) -> Result<Self> {
        let stat = fs::statx(state, c"", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::BTIME)?;
        Ok(Self { inode: stat.stx_ino, born: time_of_birth(&stat) })
    }

    fn is(self, other: Self) -> bool {
        self.inode == other.inode && self.born.zip(other.born).is_none_or(|(a, b)| a == b)
    }
}

impl Backing {
    pub fn standing(&self) -> Result<Standing> {
        Ok(match self.description.get().and_then(|(description, _)| description.home) {
            None => Standing::Unchecked,
            Some(home) if home.is(Home::of(&self.state)?) => Standing::AtHome,
            Some(_) => Standing::Copied,
        })
    }

    /// Fails if the filesystem lacks what the protocol needs.
    pub fn check_filesystem(&self) -> Result<()> {
        let scratch = Name::temp(RankId(u128::from_le_bytes(random_bytes())), 0);
        let dir = self.open_entry(&scratch.split().0, OFlags::DIRECTORY)?;
        fitness::check(self.path(), dir.as_fd(), scratch.split().1)
    }

    /// Makes this directory the home, for those who open the backing from now on. Ranks that do so at once
    /// write the same.
    pub fn make_home(&self) -> Result<()> {
        let home = Home::of(&self.state)?;
        self.redescribe(|description| Description { home: Some(home), ..description })
    }

    /// The same for a copy, which also gets an id of its own, so that it takes none of the original's journals.
    pub fn part_from_original(&self, id: BackingId) -> Result<()> {
        let home = Some(Home::of(&self.state)?);
        self.redescribe(|description| Description { id, rebuilt: false, home, ..description })
    }

    /// Where a copy keeps the original's state, until that has been filed under the new inode numbers.
    pub fn copied_dir(&self) -> Result<Name> {
        Ok(Name::root().join(format_args!(
            "{COPIED}{}.{}",
            self.id(),
            Home::of(&self.state)?.inode
        )))
    }

    /// Does nothing if another rank has done so since this one opened the backing.
    fn redescribe(&self, change: impl FnOnce(Description) -> Description) -> Result<()> {
        let Some((before, _)) = self.description.get() else { return Ok(()) };
        let temp = format!(".{DESCRIPTION}.{:x}", u64::from_le_bytes(random_bytes()));
        let placed =
            write_new(&self.state, &temp, &change(*before).text(), self.audience.file_mode())
                .and_then(|()| {
                    if self.is_as_described()? {
                        fs::renameat(&self.state, &temp, &self.state, DESCRIPTION)?;
                    }
                    Ok(fs::fsync(&self.state)?)
                });
        let _ = fs::unlinkat(&self.state, &temp, AtFlags::empty());
        placed.context(|| format!("cannot write {STATE_DIR}/{DESCRIPTION} in {:?}", self.path()))
    }

    /// Whether the description is still the one that this process has read.
    pub fn is_as_described(&self) -> Result<bool> {
        Ok(self.read_top(DESCRIPTION)?.as_ref() == self.description.get().map(|(_, text)| text))
    }
}
