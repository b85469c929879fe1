//! Buffered reading at offsets, of the index and of the main file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::io::Errno;

use crate::{Context, Error, Result};

/// Small enough to stay in the processor's cache between the copy and the checksum.
const CHUNK: usize = 256 << 10;

pub trait ReadAt: Sync {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize>;
}

impl ReadAt for File {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        FileExt::read_at(self, into, offset)
    }
}

impl ReadAt for Vec<u8> {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        io::Read::read(&mut self.get(offset as usize..).unwrap_or_default(), into)
    }
}

pub struct Window<'a> {
    source: &'a dyn ReadAt,
    buffer: Vec<u8>,
    held: Range<u64>,
    /// The least that is read at once.
    ahead: usize,
}

impl<'a> Window<'a> {
    pub fn new(source: &'a dyn ReadAt) -> Self {
        Self { source, buffer: Vec::new(), held: 0..0, ahead: CHUNK }
    }

    /// The `len` bytes at `offset`, or fewer at the end of the source.
    #[inline]
    pub fn get(&mut self, offset: u64, len: usize) -> io::Result<&[u8]> {
        if offset < self.held.start || offset + len as u64 > self.held.end {
            self.fill(offset, len.max(self.ahead))?;
        }
        let held = &self.buffer[..(self.held.end - self.held.start) as usize];
        let rest = &held[(offset - self.held.start) as usize..];
        Ok(&rest[..len.min(rest.len())])
    }

    fn fill(&mut self, offset: u64, len: usize) -> io::Result<()> {
        if self.buffer.len() < len {
            self.buffer = vec![0; len];
        }
        self.held = offset..offset;
        let mut filled = 0;
        while filled < len {
            match self.source.read_at(&mut self.buffer[filled..len], offset + filled as u64)? {
                0 => break,
                count => filled += count,
            }
        }
        self.held.end += filled as u64;
        Ok(())
    }
}

/// The bytes of a main file.
pub struct Contents<'a> {
    window: Window<'a>,
    path: &'a Path,
    /// Cloning this saves asking, for each record, what the processor can do.
    hasher: crc32fast::Hasher,
}

impl<'a> Contents<'a> {
    pub(super) fn new(file: &'a File, path: &'a Path) -> Self {
        Self { window: Window::new(file), path, hasher: crc32fast::Hasher::new() }
    }

    /// Gives the bytes in pieces, none of which ends inside a UTF-8 character.
    #[inline]
    pub fn read(
        &mut self,
        mut bytes: Range<u64>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while bytes.end - bytes.start > CHUNK as u64 {
            let chunk = self.exactly(bytes.start, CHUNK)?;
            let end = (CHUNK - 4..CHUNK).rfind(|at| chunk[*at] & 0xc0 != 0x80).unwrap_or(CHUNK);
            take(&chunk[..end])?;
            bytes.start += end as u64;
        }
        take(self.exactly(bytes.start, (bytes.end - bytes.start) as usize)?)
    }

    #[inline]
    pub fn crc(&mut self, bytes: Range<u64>) -> Result<u32> {
        let mut hasher = self.hasher.clone();
        self.read(bytes, |piece| {
            hasher.update(piece);
            Ok(())
        })?;
        Ok(hasher.finalize())
    }

    /// Prepares for reads within `bytes` in any order: holds them all if there are at most `limit`,
    /// and otherwise stops reading ahead.
    pub(crate) fn expect_jumps(&mut self, bytes: Range<u64>, limit: u64) -> Result<()> {
        let len = bytes.end - bytes.start;
        self.window.ahead = if len <= limit { CHUNK } else { 0 };
        if len <= limit { self.exactly(bytes.start, len as usize).map(drop) } else { Ok(()) }
    }

    #[inline]
    fn exactly(&mut self, offset: u64, len: usize) -> Result<&[u8]> {
        let path = self.path;
        let bytes = self.window.get(offset, len).context(|| format!("cannot read {path:?}"))?;
        if bytes.len() < len {
            return Err(Error::new(
                Errno::AGAIN,
                format!("{path:?} was truncated meanwhile; try again"),
            ));
        }
        Ok(bytes)
    }
}
