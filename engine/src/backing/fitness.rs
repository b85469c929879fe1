//! Tries what the protocol needs of a filesystem, as far as one node can, in a directory that the caller removes.

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, linkat, mkdirat};
use rustix::io::Errno;

use super::dirents::{open_dir, stat_afresh};
use super::fd_path;
use crate::{Context, Error, Result};

fn unfit(message: &str) -> Result<()> {
    Err(Error::new(Errno::OPNOTSUPP, message))
}

/// Makes a link as a pin is made: of an open file, in another directory.
pub fn check_links(dir: &Path) -> Result<()> {
    let (file, pin) = (dir.join("file"), dir.join("state/pin"));
    fs::create_dir(dir.join("state"))?;
    let open = File::create(&file)?;
    linkat(CWD, fd_path(&open), CWD, &pin, AtFlags::SYMLINK_FOLLOW)?;
    let [file, pin, dir] = [&*file, &pin, dir].map(|path| stat_afresh(CWD, path));
    let (file, pin, dir) = (file?, pin?, dir?);
    if !FileType::from_raw_mode(pin.stx_mode.into()).is_file() {
        return unfit(
            "`link` makes a symbolic link, as BeeGFS does with sysCreateHardlinksAsSymlinks",
        );
    }
    if file.stx_ino != pin.stx_ino {
        return unfit("two links to one file have different inode numbers");
    }
    // As on some overlays. A mount takes such a file for another filesystem's, which it cannot link.
    if (file.stx_dev_major, file.stx_dev_minor) != (dir.stx_dev_major, dir.stx_dev_minor) {
        return unfit("a file has another device number than its directory");
    }
    Ok(())
}

/// Ranks that create one file's state each rename a directory into the same place.
pub fn check_renames(dir: &Path) -> Result<()> {
    for name in ["first/entry", "second/entry"] {
        fs::create_dir_all(dir.join(name))?;
    }
    fs::rename(dir.join("second"), dir.join("third"))?;
    if fs::rename(dir.join("third"), dir.join("first")).is_ok() {
        return unfit("a directory replaced one that was not empty");
    }
    File::open(dir)?.sync_all().context(|| "cannot sync a directory")
}

/// Both, in a new directory of this name, for a mount of `backing`.
pub(super) fn check(backing: &Path, parent: BorrowedFd<'_>, name: &str) -> Result<()> {
    let made = mkdirat(parent, name, Mode::RWXU).and_then(|()| open_dir(parent, name));
    let dir = made.context(|| format!("cannot write in the backing {backing:?}"))?;
    // A member of the backing's group could have put another in its place.
    if stat_afresh(&dir, "")?.stx_mode & 0o022 != 0 {
        return unfit("a directory that was made private is open to others");
    }
    let scratch = fd_path(&dir).join(".");
    let checked = check_links(&scratch)
        .context(|| "hard links do not work")
        .and_then(|()| check_renames(&scratch).context(|| "renames are not sound"));
    let _ = fs::remove_dir_all(fd_path(parent).join(name));
    checked.map_err(|error| {
        let fix = if error.is_no_space() { "free some space" } else { "choose another filesystem" };
        Error::new(error.errno(), format!("{backing:?} cannot be a backing: {error}; {fix}"))
    })
}
