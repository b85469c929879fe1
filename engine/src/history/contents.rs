//! The bytes of a main file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use rustix::io::Errno;

use super::window::{CHUNK, Window};
use crate::{Context, Error, Result};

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
