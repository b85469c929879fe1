//! Gives up the histories of files at rest, for the inodes that they take.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use walkdir::WalkDir;

use super::Backing;
use crate::format::layout::{Name, STATE_DIR};
use crate::{Context, Error, Result};

#[derive(Debug, Default)]
pub struct Dropped {
    pub dropped: usize,
    pub kept: usize,
}

impl Backing {
    /// Of the files at or below these paths, which are absolute or from the top of the backing.
    pub fn drop_histories(&self, paths: &[PathBuf]) -> Result<Dropped> {
        let tops = paths.iter().map(|path| self.inside(path)).collect::<Result<Vec<_>>>()?;
        let mut count = Dropped::default();
        for top in tops {
            let entries = WalkDir::new(&top).same_file_system(true).into_iter();
            for entry in entries.filter_entry(|entry| entry.file_name() != STATE_DIR) {
                let meta = match entry.and_then(|entry| entry.metadata()) {
                    Err(error) if error.io_error().is_some_and(is_gone) => continue,
                    meta => meta.map_err(|error| Error::new(Errno::IO, error.to_string()))?,
                };
                if meta.is_file() {
                    self.drop_history(meta.ino(), &mut count)?;
                }
            }
        }
        Ok(count)
    }

    fn inside(&self, path: &Path) -> Result<PathBuf> {
        let found = std::fs::canonicalize(self.path().join(path));
        let found = found.context(|| format!("cannot find {path:?} in {:?}", self.path()))?;
        // An inode number means nothing on another filesystem.
        let device = |path: &Path| path.metadata().map(|meta| meta.dev());
        let is_state = found.components().any(|part| part.as_os_str() == STATE_DIR);
        if found.starts_with(self.path()) && !is_state && device(&found)? == device(self.path())? {
            return Ok(found);
        }
        Err(Error::new(
            Errno::INVAL,
            format!("{path:?} is not a file of the backing {:?}", self.path()),
        ))
    }

    fn drop_history(&self, inode: u64, count: &mut Dropped) -> Result<()> {
        let listing = self.look(inode)?;
        let head = listing.head().filter(|_| !listing.has_moved_from(inode));
        let Some(head) = head else { return Ok(()) };
        // A pointer is found through the state, in a copy or once the file has moved to a fresh inode.
        let idle = !listing.is_active()
            && head.owner().is_none()
            && self.ask(async |store| store.peek(&Name::pointer(listing.key)).await)?.is_none();
        let remove = || self.ask(async |store| store.remove_state(listing.key, head, false).await);
        *if idle && remove()?.is_some() { &mut count.dropped } else { &mut count.kept } += 1;
        Ok(())
    }
}

fn is_gone(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::NotFound
}
