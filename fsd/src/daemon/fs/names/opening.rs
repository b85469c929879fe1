//! Opens the file behind a node, whatever has become of its name.

use std::os::fd::OwnedFd;

use plaitfs_engine::Result;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::format::listing::{Item, Listing};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use super::Names;
use super::nodes::{Node, open_found, reopen};
use crate::fs::Caller;

/// A name that has gone is no reason to tell a program that its own path does not exist.
fn stale_if_absent(errno: Errno) -> Errno {
    if errno == Errno::NOENT { Errno::STALE } else { errno }
}

/// NFS opens no removed file again, though it can still be read. If an open that only reads has failed so, this
/// shares a descriptor that is open already. That is of no use for locks.
fn or_shared(node: &Node, flags: OFlags, opened: Result<OwnedFd>) -> Result<OwnedFd> {
    let stale = opened.as_ref().is_err_and(|error| error.errno() == Errno::STALE);
    let reads = |how: OFlags| !how.intersects(OFlags::PATH | OFlags::WRONLY);
    let shareable = stale && !node.is_dir() && flags & OFlags::RWMODE == OFlags::RDONLY;
    match shareable.then(|| node.any_file()).flatten() {
        Some(file) if flags == OFlags::PATH || fcntl_getfl(&file).is_ok_and(reads) => {
            Ok(file.try_clone()?.into())
        }
        _ => opened,
    }
}

impl Names {
    /// A descriptor that is good for `statx`.
    pub(super) fn open_to_stat(&self, node: &Node) -> Result<OwnedFd> {
        or_shared(node, OFlags::PATH, self.open_node(node, OFlags::PATH))
    }

    /// Opens a node so that the backing checks the caller too. One whose groups are unknown has only the
    /// kernel's check, since the backing would refuse it what they allow.
    pub fn open_for(&self, caller: &Caller, node: &Node, flags: OFlags) -> Result<OwnedFd> {
        let Some(rights) = self.outranks(caller).then(|| caller.rights()).flatten() else {
            return or_shared(node, flags, self.open_node(node, flags));
        };
        let found = self.open_node(node, OFlags::PATH)?;
        caller.acting(Some(rights), || open_found(found, flags))
    }

    pub fn open_node(&self, node: &Node, flags: OFlags) -> Result<OwnedFd> {
        if node.is_dir() {
            return reopen(self.nodes.dir(node.id)?, flags);
        }
        let (parent, name) = node.place();
        let dir = self.nodes.dir_in_place(parent);
        match dir.and_then(|dir| self.nodes.open_named(&dir, &name, node, flags)) {
            Err(error) if error.errno() == Errno::STALE => self.open_displaced(node, flags),
            opened => opened,
        }
    }

    /// Through an open descriptor, its pin, its directory's new place, or the inode that it has moved to.
    fn open_displaced(&self, node: &Node, flags: OFlags) -> Result<OwnedFd> {
        let listing =
            if node.foreign { Default::default() } else { self.backing.look(node.inode)? };
        let moved = self.has_moved(node, &listing)?;
        if let Some(file) = node.any_file().filter(|_| !moved) {
            return reopen(&file, flags);
        }
        if let Some(pin) = listing.pin().filter(|_| listing.is_active()) {
            let pinned = self.backing.open_entry(&Name::item(listing.key, Item::Pin(pin)), flags);
            let pinned = pinned.map_err(stale_if_absent)?;
            return if moved { Ok(pinned) } else { self.nodes.checked(node, pinned) };
        }
        let (parent, name) = node.place();
        let dir = self.nodes.dir(parent)?;
        if !moved {
            return self.nodes.open_named(&dir, &name, node, flags);
        }
        let (seen, found) = self.nodes.devices().find(&dir, &name).map_err(stale_if_absent)?;
        if self.backing.look(seen.stat.stx_ino)?.key != listing.key {
            return Err(Errno::STALE.into());
        }
        Ok(open_found(found, flags)?)
    }

    /// The state under a node's inode number may be that of a later file.
    fn has_moved(&self, node: &Node, listing: &Listing) -> Result<bool> {
        let is_old = |item: &&Item| matches!(item, Item::Old { inode, .. } if *inode == node.inode);
        let Some(old) = listing.items.iter().find(is_old) else { return Ok(false) };
        let old = self.backing.open_entry(&Name::item(listing.key, *old), OFlags::PATH);
        Ok(node.is(&self.nodes.devices().identify_opened(old.map_err(stale_if_absent)?)?))
    }
}
