//! Changes to a file's owner, mode and times.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plaitfs_engine::backing::fd_path;
use plaitfs_engine::{Error, Result};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Statx, Timestamps, Uid};
use rustix::io::Errno;

use super::Names;
use super::nodes::{Node, stat_at};
use super::views::View;
use crate::fs::Caller;

/// How often a change of mode is made before it fails.
const MAX_CHMODS: u32 = 8;

#[derive(Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub times: Option<Timestamps>,
    pub handle: Option<u64>,
    pub drop_privileges: bool,
}

fn mode_of(stat: &Statx) -> Mode {
    Mode::from_raw_mode(stat.stx_mode.into())
}

/// What a write by an unprivileged process leaves of a mode.
fn disarmed(mode: Mode) -> Mode {
    mode - Mode::SUID - if mode.contains(Mode::XGRP) { Mode::SGID } else { Mode::empty() }
}

impl Node {
    /// Whether a write may have to clear set-user-id or set-group-id, which only the kernel can tell.
    pub fn is_privileged(&self) -> bool {
        self.mode.load(Relaxed) & (libc::S_ISUID | libc::S_ISGID) != 0
    }
}

impl Names {
    /// Makes all the changes but that of the size.
    pub fn change(&self, caller: &Caller, node: &Arc<Node>, changes: &Changes) -> Result<View> {
        let fd = self.open_node(node, OFlags::PATH)?;
        self.rest_if_withdrawn(caller, (node, &fd), changes)?;
        if changes.uid.is_some() || changes.gid.is_some() {
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            self.as_caller(caller, || fs::chownat(&fd, c"", uid, gid, AtFlags::EMPTY_PATH))?;
        } else if changes.drop_privileges {
            self.drop_privileges(node)?;
        }
        if let Some(mode) = changes.mode {
            self.set_mode(caller, node, &fd, Mode::from_raw_mode(mode))?;
            // A path through leased names does not ask whether this directory may still be searched.
            if node.is_dir() && mode & libc::S_IXUSR == 0 {
                self.leases.outwait_all();
            }
        }
        if let Some(times) = &changes.times {
            let set = || fs::utimensat(fs::CWD, fd_path(&fd), times, AtFlags::empty());
            if changes.size.is_some() {
                // These come with a truncation, for which a descriptor is enough.
                set()?;
            } else {
                // A later merge would set the time again.
                let view = self.quick_view(node, &fd)?;
                self.waits.merge(caller, &view.listing, false)?;
                if view.links() == 0 {
                    self.quick_view(node, &fd)?.ensure_whole()?;
                }
                self.as_caller(caller, set)?;
            }
        }
        self.quick_view(node, &fd)
    }

    /// A rank that writes to a file whose mode forbids it lifts the mode for a moment, and may put back
    /// the one from before this change. So the mode is checked once the epochs under way have ended.
    fn set_mode(&self, caller: &Caller, node: &Arc<Node>, fd: &OwnedFd, mode: Mode) -> Result<()> {
        let (before, owners) = (mode_of(&stat_at(fd, "")?), Mode::RUSR | Mode::WUSR);
        for _ in 0..MAX_CHMODS {
            self.waits.ensure_awaited(caller)?;
            self.chmod(caller, fd, mode)?;
            // A mode that seems to be there already may be a lifted one.
            if ((before & mode).contains(owners) && before != mode)
                || !self.waits.merge(caller, &self.quick_view(node, fd)?.listing, false)?
                // The backing may have cleared the other bits by itself.
                || (mode_of(&stat_at(fd, "")?) ^ mode).bits() & 0o777 == 0
            {
                return Ok(());
            }
        }
        Err(Error::new(Errno::BUSY, "its mode keeps being changed back"))
    }

    fn chmod(&self, caller: &Caller, fd: &OwnedFd, mode: Mode) -> Result<()> {
        let set = || fs::chmod(fd_path(fd), mode);
        match self.as_caller(caller, set) {
            // This is how a kernel before Linux 5.11 disarms a file, with the ids of whoever writes to it.
            Err(error) if error.errno() == Errno::PERM && self.site_wide => {
                let before = mode_of(&stat_at(fd, "")?);
                if mode != before && mode == disarmed(before) { Ok(set()?) } else { Err(error) }
            }
            outcome => outcome,
        }
    }

    /// Clears set-user-id and set-group-id, as a write by an unprivileged process does. The backing
    /// would not: it sees the daemon write, and for an append only later.
    pub fn drop_privileges(&self, node: &Node) -> Result<()> {
        let known = Mode::from_raw_mode(node.mode.load(Relaxed));
        if disarmed(known) != known {
            let fd = self.open_node(node, OFlags::PATH)?;
            let mode = disarmed(mode_of(&stat_at(&fd, "")?));
            match fs::chmod(fd_path(&fd), mode) {
                // If the daemon does not own the file, it is unprivileged, and the backing sees to it.
                Err(Errno::PERM) => {}
                outcome => outcome?,
            }
            node.mode.store(mode.bits(), Relaxed);
        }
        Ok(())
    }
}
