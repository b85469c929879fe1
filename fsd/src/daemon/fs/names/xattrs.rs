//! Extended attributes pass through as their caller's, but for the one by which commands find their mount.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plaitfs::locate::MountInfo;
use plaitfs_engine::Result;
use plaitfs_engine::backing::fd_path;
use rustix::fs::{self, Access, OFlags, XattrFlags};
use rustix::io::Errno;

use super::Names;
use crate::fs::Caller;

/// Anyone may read these, and the kernel does so by itself, with the ids of whoever it is checking.
const ACLS: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];
const CAPABILITY: &str = "security.capability";

impl Names {
    fn at_node<T>(&self, id: u64, call: impl FnOnce(&Path) -> rustix::io::Result<T>) -> Result<T> {
        Ok(call(&fd_path(&self.open_node(&*self.nodes.get(id)?, OFlags::PATH)?))?)
    }

    /// The mode for something new in a directory. A default ACL takes the place of the `umask`.
    pub fn masked(&self, parent: u64, mode: u32, umask: u32) -> u32 {
        let has_acl = || {
            let dir = self.nodes.dir(parent).ok()?;
            fs::getxattr(fd_path(&*dir), ACLS[1], &mut [0u8; 0]).ok()
        };
        if mode & umask == 0 || has_acl().is_some() { mode } else { mode & !umask }
    }

    /// For a call that changes nothing, a mirror stands for its original.
    pub fn shown(&self, id: u64) -> u64 {
        self.nodes.original(id).unwrap_or(id)
    }

    pub fn access(&self, id: u64, mask: Access) -> Result<()> {
        let id = if mask.contains(Access::WRITE_OK) { id } else { self.shown(id) };
        let node = self.nodes.get(id)?;
        let fd = self.open_node(&node, OFlags::PATH)?;
        fs::access(fd_path(&fd), mask)?;
        // This is all that the kernel tells of a `chdir`.
        if node.is_dir() && mask == Access::EXEC_OK {
            self.nodes.keep_entered(&node, fd);
        }
        Ok(())
    }

    fn at_node_as<T>(
        &self,
        caller: &Caller,
        id: u64,
        call: impl FnOnce(&Path) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let fd = self.open_node(&*self.nodes.get(id)?, OFlags::PATH)?;
        self.as_caller(caller, || call(&fd_path(&fd)))
    }

    /// With an empty buffer, gives only the length.
    pub fn getxattr(
        &self,
        caller: &Caller,
        id: u64,
        name: &OsStr,
        value: &mut [u8],
    ) -> Result<usize> {
        let id = self.shown(id);
        if ACLS.iter().any(|acl| name == *acl) {
            // The kernel fails a permission check on any other error. With no ACL, modes decide.
            let absent = |errno| if errno == Errno::OPNOTSUPP { Errno::NODATA } else { errno };
            return self.at_node(id, |path| fs::getxattr(path, name, value).map_err(absent));
        } else if name == CAPABILITY {
            return self.at_node(id, |path| fs::getxattr(path, name, value));
        }
        self.at_node_as(caller, id, |path| fs::getxattr(path, name, value))
    }

    /// Never touches the backing.
    pub fn mount_xattr(&self, id: u64, value: &mut [u8]) -> Result<usize> {
        let id = self.shown(id);
        let info =
            MountInfo { path: self.nodes.path(&*self.nodes.get(id)?).into(), ..self.info.clone() };
        let text = serde_json::to_vec(&info).map_err(std::io::Error::from)?;
        if !value.is_empty() {
            value.get_mut(..text.len()).ok_or(Errno::RANGE)?.copy_from_slice(&text);
        }
        Ok(text.len())
    }

    pub fn listxattr(&self, caller: &Caller, id: u64, names: &mut [u8]) -> Result<usize> {
        self.at_node_as(caller, self.shown(id), |path| fs::listxattr(path, names))
    }

    pub fn setxattr(
        &self,
        caller: &Caller,
        id: u64,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
    ) -> Result<()> {
        self.check_guest(caller, name)?;
        self.at_node_as(caller, id, |path| fs::setxattr(path, name, value, flags))
    }

    pub fn removexattr(&self, caller: &Caller, id: u64, name: &OsStr) -> Result<()> {
        if name == CAPABILITY {
            // Either the kernel has checked the caller, or it is disarming a file that the caller writes.
            return self.at_node(id, |path| fs::removexattr(path, name));
        }
        self.check_guest(caller, name)?;
        self.at_node_as(caller, id, |path| fs::removexattr(path, name))
    }

    /// A user's own daemon cannot act as the others whom it lets in, so nobody would check them.
    fn check_guest(&self, caller: &Caller, name: &OsStr) -> Result<()> {
        let guest =
            !self.site_wide && ![0, rustix::process::geteuid().as_raw()].contains(&caller.uid);
        if guest && name.as_bytes().starts_with(b"system.") {
            Err(Errno::PERM.into())
        } else {
            Ok(())
        }
    }
}
