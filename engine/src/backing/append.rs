//! Writes an epoch's bytes at the end of a main file, to which someone may be appending from outside.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use rustix::fs::{self, Advice, FallocateFlags, OFlags};
use rustix::io::Errno;

use super::disk::{read_fully, write_extents};
use super::{Backing, Output};
use crate::Result;
use crate::format::layout::Name;

/// An outside append starts where the file ended, so one that reaches into an extent covers its start.
const INSPECTED: usize = 4096;

/// Whether `found` has anything but holes and the bytes that belong there.
pub fn is_foreign(found: &[u8], ours: &[u8]) -> bool {
    found.iter().zip(ours).any(|(found, ours)| found != ours && *found != 0)
}

/// Lengthens a file to `end`, and never shortens it. The backing orders that with its own appends.
fn grow(file: &File, size: u64, (offset, bytes): &(u64, Bytes)) -> std::io::Result<()> {
    let last = offset + bytes.len() as u64 - 1;
    match fs::fallocate(file, FallocateFlags::empty(), size, last + 1 - size) {
        // This can cost an outside append one byte, if it comes in the same instant and reaches so far.
        Err(Errno::OPNOTSUPP) => file.write_all_at(&bytes[bytes.len() - 1..], last),
        grown => Ok(grown?),
    }
}

impl Backing {
    pub(super) fn append(
        &self,
        name: &Name,
        extents: &[(u64, Bytes)],
        staged: &Option<(Name, Vec<Option<u64>>)>,
    ) -> Result<Output> {
        let file = self.open_file(name, OFlags::RDWR)?;
        let size = file.metadata()?.len();
        // Reading ahead of the inspection would fill the cache with zeros, only for them to be replaced.
        let _ = fs::fadvise(&file, 0, None, Advice::Random);
        let end = |(offset, bytes): &(u64, Bytes)| offset + bytes.len() as u64;
        // NFS has no atomic appends to be ordered with.
        let grows = !self.caches_names();
        if let Some(last) = extents.last().filter(|last| grows && size < end(last)) {
            grow(&file, size, last)?;
        }
        for extent @ (offset, bytes) in extents.iter().filter(|(offset, _)| grows || *offset < size)
        {
            // Ranks leave the file's end only at the end of an extent.
            if (offset + 1..end(extent)).contains(&size)
                || is_foreign(&read_fully(&file, *offset, bytes.len().min(INSPECTED))?, bytes)
            {
                return Ok(Output::Occupied);
            }
        }
        let mut rests = Vec::new();
        for (number, (offset, bytes)) in extents.iter().enumerate() {
            let source = staged.as_ref().and_then(|(log, places)| Some((log, places[number]?)));
            let copy = |source| self.copy_staged(source, (&file, *offset), bytes);
            let Ok(Range { start, end }) = source.map_or(Ok(0..0), copy) else {
                return Ok(Output::Astray);
            };
            rests.extend([
                (*offset, bytes.slice(..start)),
                (offset + end as u64, bytes.slice(end..)),
            ]);
        }
        let written = write_extents(&file, &rests);
        // The inspection may have cached zeros where another rank has yet to write.
        if self.has_stale_attributes() {
            fs::fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        written
    }
}
