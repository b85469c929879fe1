//! Times on the backing's own clock, since nodes' clocks may be wrong.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{
    AtFlags, CWD, OFlags, StatxTimestamp, Timespec, Timestamps, UTIME_OMIT, utimensat,
};

use super::dirents::stat_afresh;
use super::group::Audience;
use super::{Backing, TOUCH, fd_path};
use crate::format::layout::{Name, TEMP};
use crate::{Context, Date, Result};

pub(super) fn time_of(stamp: StatxTimestamp) -> SystemTime {
    UNIX_EPOCH + Duration::new(stamp.tv_sec.clamp(0, 1 << 60) as u64, stamp.tv_nsec)
}

impl Backing {
    /// Sets an entry's times to the present, and gives that.
    pub fn touch(&self, name: &Name) -> Result<SystemTime> {
        self.set_times(name, &TOUCH, OFlags::RDONLY).context(|| format!("cannot touch {name}"))?;
        self.modified(name)
    }

    pub(super) fn set_date(&self, name: &Name, date: Date) -> rustix::io::Result<()> {
        let (tv_sec, nanos) = date.split();
        let last_modification = Timespec { tv_sec, tv_nsec: nanos.into() };
        let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
        let times = Timestamps { last_access, last_modification };
        self.set_times(name, &times, OFlags::RDWR)
    }

    /// `access` is what a group must have to it.
    fn set_times(&self, name: &Name, times: &Timestamps, access: OFlags) -> rustix::io::Result<()> {
        if self.audience == Audience::User {
            return utimensat(&self.state, name.as_str(), times, AtFlags::SYMLINK_NOFOLLOW);
        }
        let entry = self.open_entry(name, OFlags::PATH | access)?;
        utimensat(CWD, fd_path(&entry), times, AtFlags::empty())
    }

    pub fn modified(&self, name: &Name) -> Result<SystemTime> {
        let stat = self.at(name, |dir, name| stat_afresh(dir, name));
        Ok(time_of(stat.context(|| format!("cannot stat {name}"))?.stx_mtime))
    }

    /// The present. A purge may have taken `tmp`.
    pub fn clock(&self) -> Result<SystemTime> {
        self.touch(&Name::top(TEMP)).or_else(|_| self.touch(&Name::top(".")))
    }
}
