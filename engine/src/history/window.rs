//! Buffered reading at offsets, of the index and of the main file.

use std::fs::File;
use std::io;
use std::ops::Range;

use crate::backing::read_into;

/// Small enough to stay in the processor's cache between the copy and the checksum.
pub const CHUNK: usize = 256 << 10;

pub trait ReadAt: Sync {
    /// Short only at the end.
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize>;
}

impl ReadAt for File {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        read_into(self, into, offset)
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
    pub ahead: usize,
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
        self.held.end += self.source.read_at(&mut self.buffer[..len], offset)? as u64;
        Ok(())
    }
}
