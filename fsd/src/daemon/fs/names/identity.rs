//! Tells a file from every other, even from an earlier one that had its inode number.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use plaitfs_engine::backing::{handle_crc, has_lasting_handles, time_of_birth};
use plaitfs_engine::format::frame::Birth;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags};
use rustix::io::{Errno, Result};

use super::nodes::{ROOT, kind, stat_at};

/// How often a name is opened while what it leads to keeps vanishing.
pub const MAX_LOOKS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The inode number that the mount shows.
    pub number: u64,
    pub kind: FileType,
    pub birth: Birth,
    /// The file is on another filesystem, mounted inside the backing.
    pub foreign: bool,
}

impl std::hash::Hash for Identity {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.number.hash(state);
    }
}

impl Identity {
    /// Cached attributes may lack the time of birth.
    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.number, self.kind) == (other.number, other.kind)
            && !self.birth.contradicts(other.birth)
    }
}

/// What a name led to.
#[derive(Clone, Copy)]
pub struct Seen {
    pub stat: Statx,
    pub identity: Identity,
}

struct Device {
    number: (u32, u32),
    lasting_handles: bool,
}

/// The filesystems that make up the backing. Its own comes first.
pub struct Devices {
    known: Mutex<Vec<Device>>,
    root_inode: u64,
}

impl Devices {
    pub fn new(root: BorrowedFd<'_>) -> Result<Self> {
        let stat = stat_at(root, "")?;
        let devices = Self { known: Mutex::default(), root_inode: stat.stx_ino };
        devices.device(root, &stat).map(|_| devices)
    }

    /// Its position, and whether its handles last.
    fn device(&self, fd: BorrowedFd<'_>, stat: &Statx) -> Result<(u64, bool)> {
        let number = (stat.stx_dev_major, stat.stx_dev_minor);
        loop {
            let known = self.known.lock();
            if let Some(at) = known.iter().position(|device| device.number == number) {
                return Ok((at as u64, known[at].lasting_handles));
            }
            drop(known);
            let lasting_handles = has_lasting_handles(fd)?;
            self.known.lock().push(Device { number, lasting_handles });
        }
    }

    /// The mount shows the backing's inode numbers, as far as FUSE's fixed number for the root allows.
    pub fn number_for(&self, inode: u64) -> u64 {
        match inode {
            ROOT => self.root_inode,
            inode if inode == self.root_inode => ROOT,
            inode => inode,
        }
    }

    /// A handle is better than a time of birth, which all the files made in one tick share.
    pub fn identify(&self, fd: impl AsFd, stat: &Statx) -> Result<Identity> {
        let (device, lasting_handles) = self.device(fd.as_fd(), stat)?;
        let birth = match if lasting_handles { handle_crc(fd.as_fd())? } else { None } {
            Some(crc) => Birth::Handle(crc),
            None => time_of_birth(stat).map_or(Birth::Unknown, Birth::Time),
        };
        let number = match device {
            0 => self.number_for(stat.stx_ino),
            device => stat.stx_ino ^ device.reverse_bits(),
        };
        Ok(Identity { number, kind: kind(stat), birth, foreign: device != 0 })
    }

    /// Of a descriptor that has just been opened, so that the server need not be asked again.
    pub fn identify_opened(&self, fd: impl AsFd) -> Result<Identity> {
        let wanted = StatxFlags::INO | StatxFlags::TYPE;
        let stat = fs::statx(&fd, c"", AtFlags::EMPTY_PATH, wanted)?;
        match self.identify(&fd, &stat)? {
            Identity { birth: Birth::Unknown, .. } => {
                let stat = fs::statx(&fd, c"", AtFlags::EMPTY_PATH, wanted | StatxFlags::BTIME)?;
                self.identify(&fd, &stat)
            }
            identity => Ok(identity),
        }
    }

    pub fn see(&self, fd: impl AsFd) -> Result<Seen> {
        let stat = stat_at(&fd, "")?;
        Ok(Seen { stat, identity: self.identify(fd, &stat)? })
    }

    /// What a name leads to, with an `O_PATH` descriptor. On NFS, removing a name while that is open
    /// only hides it.
    pub fn find(&self, dir: impl AsFd, name: &OsStr) -> Result<(Seen, OwnedFd)> {
        for look in 0..MAX_LOOKS {
            let how = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let fd = fs::openat(&dir, name, how, Mode::empty())?;
            match self.see(&fd) {
                Ok(seen)
                    if look == 0
                        && seen.stat.stx_attributes.contains(StatxAttributes::AUTOMOUNT) => {}
                Err(Errno::STALE | Errno::NOENT) => {}
                seen => return Ok((seen?, fd)),
            }
            // Only a call by name makes the client mount what belongs there, or drop a stale name.
            stat_at(&dir, name)?;
        }
        Err(Errno::STALE)
    }
}
