//! Extended attributes pass through, but for the one by which commands find their mount.

use std::ffi::OsStr;

use plaitfs::locate::{MOUNT_XATTR, MountInfo};
use plaitfs_engine::Result;
use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use super::Fs;

impl Fs {
    /// With an empty buffer, gives only the length.
    pub fn getxattr(&self, id: u64, name: &OsStr, value: &mut [u8]) -> Result<usize> {
        let id = self.shown(id);
        if name != MOUNT_XATTR {
            return self.at_node(id, |path| fs::getxattr(path, name, value));
        }
        let info =
            MountInfo { path: self.nodes.path(&*self.nodes.get(id)?).into(), ..self.info.clone() };
        let text = serde_json::to_vec(&info).map_err(std::io::Error::from)?;
        if !value.is_empty() {
            value.get_mut(..text.len()).ok_or(Errno::RANGE)?.copy_from_slice(&text);
        }
        Ok(text.len())
    }

    pub fn listxattr(&self, id: u64, names: &mut [u8]) -> Result<usize> {
        self.at_node(self.shown(id), |path| fs::listxattr(path, names))
    }

    pub fn setxattr(&self, id: u64, name: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        self.at_node(id, |path| fs::setxattr(path, name, value, flags))
    }

    pub fn removexattr(&self, id: u64, name: &OsStr) -> Result<()> {
        self.at_node(id, |path| fs::removexattr(path, name))
    }
}
