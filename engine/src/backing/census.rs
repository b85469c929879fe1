//! Proves that files are no longer in the user's tree.
//!
//! One walk cannot, since a directory may be renamed from a part that it has yet to read into one that
//! it has read. So the tree is walked in passes, each of which reads only the directories that have
//! changed. A pass that reads none, and meets no error, shows that the tree was as it had been read
//! at the moment when that pass began.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use super::Backing;
use super::dirents::{forget_listing, open_dir, read_dirents, stat_afresh};
use super::times::time_of;
use crate::format::layout::STATE_DIR;
use crate::{Context, Error, FileKey, Result};

/// The pauses between them double, and so outlast the tick of a clock that counts whole seconds.
const MAX_PASSES: u32 = 9;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// How long a FUSE client may answer from its cache.
const CACHE_TIME: Duration = Duration::from_millis(1100);
/// A time that is further ahead of the backing's clock was set before that clock stepped back.
const FUTURE: Duration = Duration::from_secs(3600);
/// A longer path is replaced by a descriptor, so the walk holds one for each such length of its depth.
const MAX_PATH: usize = 2048;

/// A directory, as it was last read.
struct Reading {
    /// None if the directory could change again within the same tick, and so keep its time.
    ctime: Option<SystemTime>,
    subdirs: Vec<OsString>,
}

struct Census<'a> {
    backing: &'a Backing,
    device: (u32, u32),
    /// A time that the backing's clock has reached.
    clock: SystemTime,
    sought: HashMap<u64, Vec<FileKey>>,
    unseen: HashSet<FileKey>,
    /// By inode: what the last pass met and this one has not yet, and what this one has.
    earlier: HashMap<u64, Reading>,
    met: HashMap<u64, Reading>,
    /// Why this pass proves nothing.
    doubt: Option<Error>,
}

fn device_of(stat: &Statx) -> (u32, u32) {
    (stat.stx_dev_major, stat.stx_dev_minor)
}

impl Backing {
    /// `inodes` pairs each inode with a file that it may be. Returns the files that, at one moment during
    /// the call, had none of their inodes in the user's tree. Fails if that cannot be proved.
    pub fn prove_deleted(&self, inodes: HashSet<(u64, FileKey)>) -> Result<HashSet<FileKey>> {
        let mut sought = HashMap::<_, Vec<_>>::new();
        inodes.iter().for_each(|(inode, key)| sought.entry(*inode).or_default().push(*key));
        let root = Rc::new(open_dir(self.root(), ".")?);
        let mut census = Census {
            backing: self,
            device: device_of(&stat_afresh(&root, "")?),
            clock: self.clock()?,
            sought,
            unseen: inodes.into_iter().map(|(_, key)| key).collect(),
            earlier: HashMap::new(),
            met: HashMap::new(),
            doubt: None,
        };
        let mut passes = 0;
        loop {
            passes += 1;
            match census.pass(&root) {
                Err(doubt) if !census.unseen.is_empty() && passes == MAX_PASSES => {
                    return Err(doubt);
                }
                Err(_) if !census.unseen.is_empty() => {}
                _ => return Ok(census.unseen),
            }
            std::thread::sleep(census.lag().max(FIRST_PAUSE * (1 << (passes - 1))));
        }
    }
}

impl Census<'_> {
    /// How old the backing's answers may be.
    fn lag(&self) -> Duration {
        if self.backing.has_stale_attributes() { CACHE_TIME } else { Duration::ZERO }
    }

    fn pass(&mut self, root: &Rc<OwnedFd>) -> Result<()> {
        self.earlier = std::mem::take(&mut self.met);
        let mut due = vec![(root.clone(), PathBuf::from("."))];
        while let Some((base, path)) = due.pop().filter(|_| !self.unseen.is_empty()) {
            let is_top = Rc::ptr_eq(&base, root) && path.as_os_str() == ".";
            let visited = self.visit(&base, &path).and_then(|mut subdirs| {
                subdirs.retain(|name| !is_top || name != STATE_DIR);
                let (base, path) = match path.as_os_str().len() {
                    ..MAX_PATH => (base, path.as_path()),
                    _ => (Rc::new(open_dir(&base, &path)?), Path::new(".")),
                };
                due.extend(subdirs.iter().map(|name| (base.clone(), path.join(name))));
                Ok(())
            });
            if let Err(error) = visited.context(|| format!("cannot read {path:?}")) {
                self.doubt = Some(error);
            }
        }
        // Renames during the pass may have led it to one directory twice, and past another.
        if !self.earlier.is_empty() {
            self.doubt.get_or_insert_with(|| Error::new(Errno::AGAIN, "directories keep moving"));
        }
        self.doubt.take().map_or(Ok(()), Err)
    }

    /// Gives the directories to visit below this one.
    fn visit(&mut self, base: &OwnedFd, path: &Path) -> Result<Vec<OsString>> {
        let stat = stat_afresh(base, path)?;
        if device_of(&stat) != self.device || self.met.contains_key(&stat.stx_ino) {
            return Ok(Vec::new());
        }
        let reading = match self.earlier.remove(&stat.stx_ino) {
            Some(reading) if reading.ctime == Some(time_of(stat.stx_ctime)) => reading,
            _ => {
                let changing = || Error::new(Errno::AGAIN, format!("{path:?} keeps changing"));
                self.doubt.get_or_insert_with(changing);
                self.read(&open_dir(base, path)?, &stat)?
            }
        };
        let subdirs = reading.subdirs.clone();
        self.met.insert(stat.stx_ino, reading);
        Ok(subdirs)
    }

    fn read(&mut self, dir: &OwnedFd, stat: &Statx) -> Result<Reading> {
        if stat_afresh(dir, "")?.stx_ino != stat.stx_ino {
            return Err(Error::new(Errno::AGAIN, "it keeps being replaced"));
        }
        let (ctime, lag) = (time_of(stat.stx_ctime), self.lag());
        let is_past_or_far = |clock| ctime + lag < clock || ctime > clock + FUTURE;
        if ctime + lag >= self.clock {
            self.clock = self.backing.clock()?;
        }
        forget_listing(dir)?;
        let dirents = read_dirents(dir)?;
        // Some FUSE filesystems list numbers that are not those of the inodes.
        let numbered = dirents.iter().any(|it| it.name == "." && it.inode == stat.stx_ino);
        let mut subdirs = Vec::new();
        for dirent in dirents.into_iter().filter(|it| it.name != "." && it.name != "..") {
            let (inode, kind) = if numbered && dirent.kind != FileType::Unknown {
                (dirent.inode, dirent.kind)
            } else {
                let stat = stat_afresh(dir, &dirent.name)?;
                (stat.stx_ino, FileType::from_raw_mode(stat.stx_mode.into()))
            };
            if kind.is_dir() {
                subdirs.push(dirent.name);
            } else if let Some(keys) = self.sought.get(&inode).filter(|_| kind.is_file()) {
                keys.iter().for_each(|key| _ = self.unseen.remove(key));
            }
        }
        Ok(Reading { ctime: is_past_or_far(self.clock).then_some(ctime), subdirs })
    }
}
