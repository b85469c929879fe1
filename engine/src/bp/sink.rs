//! Buffered writing from an offset on.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use crate::Result;

/// Several sinks can fill different parts of one file.
pub struct Sink<'a> {
    file: &'a File,
    /// Where the buffer goes.
    at: u64,
    buffer: Vec<u8>,
}

impl<'a> Sink<'a> {
    pub fn new(file: &'a File, at: u64, capacity: usize) -> Self {
        Self { file, at, buffer: Vec::with_capacity(capacity) }
    }

    pub fn offset(&self) -> u64 {
        self.at + self.buffer.len() as u64
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() > self.buffer.capacity() - self.buffer.len() {
            return self.overflow(bytes);
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    #[cold]
    fn overflow(&mut self, bytes: &[u8]) -> Result<()> {
        self.flush()?;
        if bytes.len() <= self.buffer.capacity() {
            self.buffer.extend_from_slice(bytes);
        } else {
            self.file.write_all_at(bytes, self.at)?;
            self.at += bytes.len() as u64;
        }
        Ok(())
    }

    /// Leaves room for bytes that are written some other way.
    pub fn skip(&mut self, len: u64) -> Result<()> {
        self.flush()?;
        self.at += len;
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.write_all_at(&self.buffer, self.at)?;
        self.at = self.offset();
        self.buffer.clear();
        Ok(())
    }
}

/// Only a hint, which makes the writes cheaper where the filesystem takes it.
pub fn reserve(file: &File, len: u64) {
    let _ = fallocate(file, FallocateFlags::KEEP_SIZE, 0, len);
}
