//! The mapped files of a journal directory: segments, and what lanes need too.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use memmap2::MmapMut;
use rustix::fs::{FallocateFlags, IFlags};
use rustix::io::Errno;

use super::{Memory, Storage};
use crate::{Context, Result};

pub const SEGMENT: &str = "segment.";

pub fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

pub fn map(file: &File) -> std::io::Result<Memory> {
    // SAFETY: the directory is private and locked, so nothing else changes or shortens the file.
    Ok(Box::new(unsafe { MmapMut::map_mut(file) }?))
}

/// Claims blocks now: a store to a mapped page that has none is a SIGBUS on a full disk.
pub fn allocate(file: &File, Range { start, end }: Range<u64>) -> std::io::Result<()> {
    // Btrfs would need a new block each time that a page is written again. Others lack the flag.
    let _ = rustix::fs::ioctl_getflags(file)
        .and_then(|flags| rustix::fs::ioctl_setflags(file, flags | IFlags::NOCOW));
    match rustix::fs::fallocate(file, FallocateFlags::empty(), start, end - start) {
        Err(Errno::OPNOTSUPP) => file.write_all_at(&vec![0; (end - start) as usize], start),
        allocated => Ok(allocated?),
    }
}

#[derive(Clone)]
pub struct Files(pub PathBuf);

impl Files {
    pub fn path(&self, number: u32) -> PathBuf {
        self.0.join(format!("{SEGMENT}{number}"))
    }
}

impl Storage for Files {
    fn create(&mut self, number: u32, len: usize) -> Result<Memory> {
        let path = self.path(number);
        let created = private().create(true).truncate(true).open(&path).and_then(|file| {
            allocate(&file, 0..len as u64)?;
            map(&file)
        });
        created
            .inspect_err(|_| self.remove(number))
            .context(|| format!("cannot extend the journal {:?}", self.0))
    }

    fn remove(&mut self, number: u32) {
        // One that stays behind holds only spent parts.
        let _ = fs::remove_file(self.path(number));
    }
}
