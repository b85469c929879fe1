//! What the outer shell opened before there was a mount.

use std::fs::{self, File, Metadata};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plaitfs_engine::{Context, Error, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags};

use crate::{cli, launch};

/// An open file or directory that still has a name.
struct Descriptor {
    /// Never closed, since it is the command's.
    fd: ManuallyDrop<OwnedFd>,
    path: PathBuf,
    meta: Metadata,
    flags: OFlags,
}

impl Descriptor {
    /// None unless the command inherits it, and it is in `dir`.
    fn below(dir: &Path, number: RawFd) -> Result<Option<Self>> {
        let link = format!("/proc/self/fd/{number}");
        let Some(path) = fs::read_link(&link).ok().filter(|path| path.starts_with(dir)) else {
            return Ok(None);
        };
        // SAFETY: it is open, as its link shows, and this copy is never dropped.
        let fd = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
        let meta =
            fs::metadata(&link).context(|| format!("cannot examine the open file {path:?}"))?;
        let flags = rustix::fs::fcntl_getfl(&*fd)?;
        let inherited = !rustix::io::fcntl_getfd(&*fd)?.contains(FdFlags::CLOEXEC);
        Ok((inherited && meta.nlink() > 0).then_some(Self { fd, path, meta, flags }))
    }

    fn is(&self, other: &Metadata) -> bool {
        (self.meta.dev(), self.meta.ino()) == (other.dev(), other.ino())
    }
}

/// The descriptors that must lead through the mount: files that are open for appending, and directories.
/// Any other shares its offset with the outer shell, which a new one would not.
pub struct Inherited(Vec<Descriptor>);

impl Inherited {
    /// Looks while the backing can still be seen.
    pub fn below(backing: &Path) -> Result<Self> {
        let mut found = Vec::new();
        // `exec 9>>lock; flock 9` wants the lock, which a new descriptor would not have.
        let others = launch::inherited()?.into_iter().filter(|number| !has_lock(*number));
        for number in (0..=2).chain(others) {
            let Some(open) = Descriptor::below(backing, number)? else { continue };
            let appends = open.meta.is_file() && open.flags.contains(OFlags::APPEND);
            if !appends && !open.meta.is_dir() {
                continue;
            }
            if !fs::metadata(&open.path).is_ok_and(|named| open.is(&named)) {
                let moved = format!(
                    "{:?} was moved or replaced after the shell opened it; redirect inside the command",
                    open.path
                );
                return Err(Error::new(Errno::STALE, moved));
            }
            found.push(open);
        }
        Ok(Self(found))
    }

    /// Opens each by its path again. Those on one file, as after `2>&1`, share one open file.
    pub fn reopen(mut self) -> Result<()> {
        while let Some(first) = self.0.pop() {
            let file = rustix::fs::open(&first.path, first.flags | OFlags::CLOEXEC, Mode::empty())
                .map(File::from)
                .context(|| format!("cannot open {:?} again, through the mount", first.path))?;
            let alike =
                |other: &mut Descriptor| other.is(&first.meta) && other.flags == first.flags;
            let others: Vec<_> = self.0.extract_if(.., alike).collect();
            for mut open in others.into_iter().chain([first]) {
                rustix::io::dup2(&file, &mut open.fd)?;
            }
        }
        Ok(())
    }
}

fn has_lock(number: RawFd) -> bool {
    fs::read_to_string(format!("/proc/self/fdinfo/{number}"))
        .is_ok_and(|info| info.contains("\nlock:"))
}

/// `plait run BACKING M -- COMMAND >> M/log` opens the file before the mount is there, on the node's own disk.
pub fn warn_of_hidden_output(mountpoint: &Path) {
    let mut hidden: Vec<PathBuf> = [1, 2]
        .into_iter()
        .filter_map(|number| Descriptor::below(mountpoint, number).ok().flatten())
        .filter(|open| fs::metadata(mountpoint).is_ok_and(|mount| mount.dev() != open.meta.dev()))
        .map(|open| open.path)
        .collect();
    hidden.dedup();
    for path in hidden {
        cli::warn(format_args!(
            "{path:?} was opened before the mount, so this output stays underneath it, and will not reach \
            the backing; redirect inside the command, as in sh -c 'PROGRAM >> FILE'"
        ));
    }
}
