//! Finds the sound entries of an index, stepping over gaps and damage.

use std::ops::Range;

use super::window::{ReadAt, Window};
use crate::Result;
use crate::format::envelope::{Enveloped, HEADER_LEN, Seal};
use crate::format::index::Entry;

/// How much is searched at once for the start of an entry.
const SEARCH: usize = 4096;

pub struct Entries<'a> {
    window: Window<'a>,
    /// The part of the index that is still to be read.
    pub rest: Range<u64>,
}

impl<'a> Entries<'a> {
    pub fn new(index: &'a dyn ReadAt, rest: Range<u64>) -> Self {
        Self { window: Window::new(index), rest }
    }

    /// Where the next sound entry is, and its body. One from a newer release is an error.
    pub fn next(&mut self) -> Result<Option<(Range<u64>, &[u8])>> {
        while self.rest.start + HEADER_LEN as u64 <= self.rest.end {
            let at = self.rest.start;
            let seal = match Seal::of::<Entry>(self.window.get(at, HEADER_LEN)?) {
                Ok(seal) => seal,
                Err(error) if error.is_damage() => {
                    self.search_from(at + 1)?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            // The header has a checksum of its own, so its length holds even if the body is damaged.
            self.rest.start += seal.len as u64;
            if self.rest.start > self.rest.end {
                break;
            }
            if seal.body(self.window.get(at, seal.len)?).is_some() {
                let body = &self.window.get(at, seal.len)?[HEADER_LEN..];
                return Ok(Some((at..self.rest.start, body)));
            }
        }
        Ok(None)
    }

    fn search_from(&mut self, at: u64) -> Result<()> {
        let bytes = self.window.get(at, SEARCH)?;
        self.rest.start = match memchr::memmem::find(bytes, &Entry::MAGIC) {
            Some(found) => at + found as u64,
            None if bytes.len() < SEARCH => self.rest.end,
            None => at + (SEARCH - Entry::MAGIC.len()) as u64,
        };
        Ok(())
    }
}
