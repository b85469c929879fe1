//! Finds the mount, or the backing, that a path is in.

mod table;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use plaitfs_engine::backing::Backing;
use plaitfs_engine::format::layout::STATE_DIR;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use self::table::{Filesystem, filesystem_of, mounted_at};
use crate::cli::invalid;

/// Every file on a mount has this attribute, unlisted, with a [`MountInfo`] as its value.
pub const MOUNT_XATTR: &str = plaitfs_client::wire::MOUNT_XATTR;

/// A daemon answers for the attribute at once, unless it is suspended or its backing hangs.
const ANSWER_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountInfo {
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    pub journal_dir: PathBuf,
    /// The file that was asked, from the top of the backing.
    pub path: OsString,
}

pub struct MainFile {
    pub backing: Backing,
    pub path: PathBuf,
}

/// None if the path exists, and is on some other filesystem.
pub fn mount_info(path: &Path) -> Result<Option<MountInfo>> {
    let (asked, (sender, answer)) = (path.to_owned(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let mut text = vec![0; 64 << 10];
        sender.send(
            rustix::fs::getxattr(asked, MOUNT_XATTR, &mut text[..]).map(|len| text[..len].to_vec()),
        )
    });
    match answer.recv_timeout(ANSWER_TIME) {
        Ok(Ok(text)) => Ok(serde_json::from_slice(&text).ok()),
        Ok(Err(Errno::NODATA | Errno::OPNOTSUPP)) => Ok(None),
        Ok(Err(Errno::NOTCONN | Errno::CONNABORTED)) => Err(Error::new(
            Errno::NOTCONN,
            format!("the daemon of {path:?} is dead; mount again to merge its journal"),
        )),
        Ok(Err(errno)) => Err(errno).context(|| format!("cannot use {path:?}")),
        Err(_) => Err(Error::new(
            Errno::TIMEDOUT,
            format!("{path:?} does not answer; is its daemon suspended?"),
        )),
    }
}

pub fn on_mount(path: &Path) -> Result<MountInfo> {
    mount_info(path)?.ok_or_else(|| invalid(format!("{path:?} is not on a plaitfs mount")))
}

/// The backing that contains a path of its own, not of a mount.
pub fn backing_of(path: &Path) -> Result<MainFile> {
    let path = fs::canonicalize(path).context(|| format!("cannot find {path:?}"))?;
    let root = path.ancestors().find(|dir| dir.join(STATE_DIR).is_dir());
    let root = root.ok_or_else(|| {
        invalid(format!("{path:?} is neither on a plaitfs mount nor in a backing"))
    })?;
    Ok(MainFile { backing: Backing::open(root)?, path })
}

/// Takes a path on a mount or in the backing. On a mount, first merges what is pending.
pub fn main_file(path: &Path) -> Result<MainFile> {
    let Some(info) = mount_info(path)? else { return backing_of(path) };
    if path.is_file() {
        File::open(path).context(|| format!("cannot open {path:?}"))?;
    }
    Ok(MainFile { backing: Backing::open(&info.backing)?, path: info.backing.join(info.path) })
}
