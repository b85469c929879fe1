//! Finds the mount, or the backing, that a path is in.

mod reach;
mod table;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use plaitfs_engine::backing::Backing;
use plaitfs_engine::format::layout::STATE_DIR;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use self::reach::{LockKind, Reach};
pub use self::table::{Filesystem, Table, filesystem_of, mounted_at};
use crate::cli::invalid;
use crate::places::resolve;

/// Every file on a mount has this attribute, unlisted, with a [`MountInfo`] as its value.
pub const MOUNT_XATTR: &str = plaitfs_client::wire::MOUNT_XATTR;

/// A daemon answers for the attribute at once, unless it is suspended or its backing hangs.
const ANSWER_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MountInfo {
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    pub journal_dir: PathBuf,
    /// The file that was asked, from the top of the backing.
    pub path: OsString,
    /// `plait run` made the mountpoint, which goes with the mount.
    #[serde(default)]
    pub temporary: bool,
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
    let info = mount_info(path)?;
    info.ok_or_else(|| invalid(format!("{path:?} is not on a plaitfs mount")))?.leading_to(path)
}

impl MountInfo {
    /// A rank may know the working directory by a name that another has since changed.
    fn leading_to(self, path: &Path) -> Result<Self> {
        let inode = |path: &Path| fs::metadata(path).map(|meta| meta.ino()).ok();
        let leads =
            |top: &PathBuf| inode(&top.join(&self.path)).is_some_and(|it| Some(it) == inode(path));
        // `plait run` may have exchanged the two.
        if path.is_absolute()
            || self.path.is_empty()
            || [&self.mountpoint, &self.backing].into_iter().any(leads)
        {
            return Ok(self);
        }
        Err(invalid(format!(
            "{path:?} is no longer at {:?}; give its path from the top of the mount",
            self.path
        )))
    }
}

/// The same place in the backing, for a path at which `plait run` shows a mount in the backing's stead.
/// There the two have changed places, so the backing is at the mountpoint. Any other path stays as it is.
pub fn uncovered(path: &Path) -> Result<PathBuf> {
    let resolved = resolve(path)?;
    if !filesystem_of(&resolved)?.is_ours() {
        return Ok(path.into());
    }
    let info = mount_info(&resolved)?.filter(|info| resolved.starts_with(&info.backing));
    Ok(info.map_or(path.into(), |info| info.mountpoint.join(info.path)))
}

/// The innermost backing that contains a path of its own, not of a mount.
pub fn backing_of(path: &Path) -> Result<MainFile> {
    let path = fs::canonicalize(path).context(|| format!("cannot find {path:?}"))?;
    for root in path.ancestors() {
        let state = root.join(STATE_DIR);
        // To pass over a backing by mistake would find no history in the one around it.
        match fs::metadata(&state).or_else(|_| fs::metadata(&state)) {
            Ok(meta) if meta.is_dir() => {
                return Ok(MainFile { backing: Backing::open(root)?, path });
            }
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Err(error).context(|| format!("cannot look for {state:?}"));
            }
            _ => {}
        }
    }
    Err(invalid(format!("{path:?} is neither on a plaitfs mount nor in a backing")))
}

/// Takes a path on a mount or in the backing. On a mount, first merges what is pending.
pub fn main_file(path: &Path) -> Result<MainFile> {
    let Some(info) = mount_info(path)? else { return backing_of(path) };
    let info = info.leading_to(path)?;
    if fs::metadata(path).context(|| format!("cannot find {path:?}"))?.is_file() {
        File::open(path).context(|| format!("cannot open {path:?}"))?;
    }
    backing_of(&uncovered(&info.backing)?.join(info.path))
}
