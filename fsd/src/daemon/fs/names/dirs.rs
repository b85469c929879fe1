//! Open directories, and their entries.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use parking_lot::Mutex;
use plaitfs_engine::Result;
use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom};
use rustix::io::Errno;

use super::nodes::{if_there, kind, stat_at};
use super::{Names, is_hidden};
use crate::fs::Caller;

pub struct Listed {
    /// The inode number to show.
    pub id: u64,
    /// Where to go on after this entry.
    pub next: u64,
    pub kind: FileType,
    pub name: OsString,
}

impl Names {
    pub fn opendir(&self, caller: &Caller, id: u64) -> Result<u64> {
        if self.is_mirror(id) {
            return Ok(0);
        }
        let node = self.nodes.get(id)?;
        let dir = Arc::new(File::from(self.open_for(caller, &node, OFlags::DIRECTORY)?));
        node.add_file(&dir);
        let handle = self.new_id();
        self.dirs.lock().insert(handle, Arc::new(Mutex::new(dir)));
        Ok(handle)
    }

    fn dir_handle(&self, handle: u64) -> Result<Arc<Mutex<Arc<File>>>> {
        Ok(self.dirs.lock().get(&handle).cloned().ok_or(Errno::BADF)?)
    }

    /// About `room` bytes of the entries from `offset` on, and none only at the end.
    pub fn readdir(&self, id: u64, handle: u64, offset: u64, room: usize) -> Result<Vec<Listed>> {
        if self.is_mirror(id) {
            return Ok(Vec::new());
        }
        let dir = self.dir_handle(handle)?;
        let dir = dir.lock();
        self.entries(id, &dir, offset, room).or_else(|errno| match errno {
            Errno::NOENT if stat_at(&*dir, "").is_ok_and(|stat| stat.stx_nlink == 0) => {
                Ok(Vec::new())
            }
            // The C library would take it for the end of a directory that was removed.
            Errno::NOENT => Err(Errno::IO.into()),
            errno => Err(errno.into()),
        })
    }

    fn entries(
        &self,
        id: u64,
        dir: &File,
        offset: u64,
        room: usize,
    ) -> rustix::io::Result<Vec<Listed>> {
        fs::seek(dir, SeekFrom::Start(offset))?;
        let (mut buffer, mut listed) = (Vec::with_capacity(room), Vec::new());
        let mut entries = RawDir::new(dir, buffer.spare_capacity_mut());
        while listed.is_empty() || !entries.is_buffer_empty() {
            let Some(entry) = entries.next().transpose()? else { break };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                FileType::Unknown => if_there(dir, || stat_at(dir, name))?.map(|stat| kind(&stat)),
                kind => Some(kind),
            };
            if let Some(kind) = kind.filter(|_| !is_hidden(id, name)) {
                let (id, next) =
                    (self.nodes.devices().number_for(entry.ino()), entry.next_entry_cookie());
                listed.push(Listed { id, next, kind, name: name.to_owned() });
            }
        }
        Ok(listed)
    }

    pub fn fsyncdir(&self, handle: u64) -> Result<()> {
        Ok(fs::fsync(&*self.dir_handle(handle)?.lock())?)
    }

    pub fn releasedir(&self, handle: u64) {
        // Closing it may wait for the backing, so it is done with the lock let go.
        let _closed = self.dirs.lock().remove(&handle);
    }
}
