//! Opens a main file and its index so that they agree, while ranks may be merging into both.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::copies::{Candidate, Orphans, is_copy};
use super::survey::Survey;
use crate::backing::{Backing, birth_of};
use crate::format::frame::Birth;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item, Phase};
use crate::{Context, Error, FileId, Result};

/// The index is renamed twice in each epoch, so an attempt to open it can come too late.
const ATTEMPTS: u64 = 100;

pub struct View {
    pub main: File,
    pub inode: u64,
    pub birth: Birth,
    /// The main file has no holes before this.
    pub len: u64,
    pub index: Option<Index>,
    /// No epoch was under way, so the index and the main file should end together.
    pub settled: bool,
    /// The index was made for the original, of which the main file is a copy.
    pub copied: bool,
}

pub struct Index {
    pub file: File,
    pub head: Head,
    pub len: u64,
}

impl Index {
    /// Every index starts with a snapshot, and the head of a resting file points to one.
    pub fn least_len(&self) -> u64 {
        if self.head.phase == Phase::Resting { self.head.at.saturating_add(1) } else { 1 }
    }
}

pub fn stat(file: &File) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    Ok(fs::statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, wanted)?)
}

impl View {
    pub fn take(backing: &Backing, path: &Path) -> Result<Self> {
        Self::open(backing, path).context(|| format!("cannot read {path:?}"))
    }

    fn open(backing: &Backing, path: &Path) -> Result<Self> {
        // Without NONBLOCK, opening a FIFO would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let main = File::from(fs::open(path, flags, Mode::empty())?);
        let first = stat(&main)?;
        if !FileType::from_raw_mode(first.stx_mode.into()).is_file() {
            return Err(Error::new(Errno::INVAL, "it is not a regular file"));
        }
        fs::fcntl_setfl(&main, backing.uncached())?;
        let (inode, birth) = (first.stx_ino, birth_of(main.as_fd(), &first));
        if is_copy(backing)? {
            let name = path.strip_prefix(backing.path()).unwrap_or(path).as_os_str().as_bytes();
            let main =
                Candidate { file: main, path: name.into(), inode, birth, len: first.stx_size };
            return Self::in_copy(backing, main);
        }
        for attempt in 0..ATTEMPTS {
            std::thread::sleep(Duration::from_micros(200 * attempt));
            backing.refresh(&main)?;
            let size = stat(&main)?.stx_size;
            let listing = backing.look(inode)?;
            let index = match listing.head().filter(|_| !listing.has_moved_from(inode)) {
                Some(head) => {
                    let name = Name::item(listing.key, Item::Head(head));
                    match backing.open_file(&name, OFlags::RDONLY) {
                        Ok(file) => {
                            backing.refresh(&file)?;
                            Some(Index { len: stat(&file)?.stx_size, file, head })
                        }
                        Err(error) if error.is_missing() => continue,
                        Err(error) => return Err(error).context(|| format!("cannot open {name}")),
                    }
                }
                None => None,
            };
            let size_after = stat(&main)?.stx_size;
            let after = backing.look(inode)?;
            // A listing can miss a head that is being renamed.
            let headless = listing.head().is_none() && !listing.items.is_empty();
            if listing.head().is_some() != after.head().is_some() || (headless && attempt < 3) {
                continue;
            }
            let finished = listing.head().is_none_or(|head| head.is_finished());
            let settled = finished && listing.head() == after.head() && size == size_after;
            let len = listing.visible_len(size).min(after.visible_len(size_after));
            return Ok(Self { main, inode, birth, len, index, settled, copied: false });
        }
        Err(Error::new(
            Errno::AGAIN,
            "its index is renamed faster than it can be opened; try again",
        ))
    }

    fn in_copy(backing: &Backing, main: Candidate) -> Result<Self> {
        let orphans = Orphans::gather(backing)?;
        let orphan = orphans.of(&main)?;
        let index = orphan.map(|it| it.index(backing)).transpose()?;
        let len = orphan.map_or(main.len, |it| it.listing.visible_len(main.len));
        let settled = orphan.is_none_or(|it| it.head.is_finished());
        let Candidate { file: main, inode, birth, .. } = main;
        Ok(Self { main, inode, birth, len, index, settled, copied: true })
    }

    pub fn is_removed(&self) -> Result<bool> {
        Ok(stat(&self.main)?.stx_nlink == 0)
    }

    pub fn id(&self) -> Option<FileId> {
        self.index.as_ref().map(|index| index.head.id)
    }

    /// Brings a survey of an earlier state of this index up to date.
    pub fn survey_from(&self, earlier: Survey) -> Result<Survey> {
        match &self.index {
            Some(index) => earlier.extended(&index.file, index.len),
            None => Ok(Survey::default()),
        }
    }
}
