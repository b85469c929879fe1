//! Reading, and every change to a file's contents that is not an append.
//!
//! These go straight to the backing unless the file is active. Then a read first merges, and a change
//! becomes an epoch, so that both are ordered with the appends of every rank.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use plaitfs_config::Pointer;
use plaitfs_engine::Result;
use plaitfs_engine::backing::{TOUCH, read_into};
use plaitfs_engine::protocol::{Command, Edit, MAX_BLOCK, Outcome, TICK};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::attrs::View;
use super::handles::Handle;
use super::nodes::{Node, stat_at};
use super::{Caller, Fs};

impl Fs {
    /// Fills as much of `buffer` as the file has, and gives the count.
    pub fn read(
        &self,
        caller: &Caller,
        handle: u64,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let handle = self.handle(handle)?;
        self.read_queue(caller, &handle, buffer)
            .unwrap_or_else(|| self.read_file(caller, &handle, offset, buffer))
    }

    pub(super) fn read_file(
        &self,
        caller: &Caller,
        handle: &Handle,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let (file, view) =
            self.up_to(caller, handle, offset.saturating_add(buffer.len() as u64))?;
        let wanted = view.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        let mut filled = 0;
        if handle.role.collective.load(Relaxed) {
            filled = self.read_stripes(
                caller,
                (&handle.node, &file, &view),
                offset,
                &mut buffer[..wanted],
            )?;
        }
        Ok(filled + read_into(&file, &mut buffer[filled..wanted], offset + filled as u64)?)
    }

    pub fn merge_for_reader(&self, caller: &Caller, handle: u64) -> Result<()> {
        let reader = self.handle(handle).ok().filter(|handle| handle.reads());
        reader.map_or(Ok(()), |handle| self.up_to(caller, &handle, u64::MAX).map(drop))
    }

    /// The handle's file, merged first if it does not yet reach `end`.
    pub(super) fn up_to(
        &self,
        caller: &Caller,
        handle: &Handle,
        end: u64,
    ) -> Result<(std::sync::Arc<File>, View)> {
        let (file, view) = self.current(caller, handle)?;
        if end > view.len() && view.listing.is_active() {
            self.call_has_returned(caller, &handle.node);
            self.seal(handle);
            self.merge(caller, &view.listing, true)?;
            self.backing.refresh(&file)?;
            return self.current(caller, handle);
        }
        Ok((file, view))
    }

    /// Says whether the edit was made. If not, the file has no state, and the caller edits it directly.
    fn edit(
        &self,
        caller: &Caller,
        node: &Node,
        file: &File,
        view: &View,
        edit: Edit,
    ) -> Result<bool> {
        Ok(self.command(caller, Command::Edit(self.anchor(node, file, view)?, edit))?
            == Outcome::Done)
    }

    pub(super) fn write_at(
        &self,
        caller: &Caller,
        handle: &Handle,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let (file, view) = self.current(caller, handle)?;
        let end = offset + bytes.len() as u64;
        if view.listing.is_active() {
            self.check_len(&file, &view, end)?;
            let edit = Edit::Overwrite { offset, bytes: Bytes::copy_from_slice(bytes) };
            if self.edit(caller, &handle.node, &file, &view, edit)? {
                return Ok(());
            }
        }
        note_overwritten(handle, offset, end);
        let started = Instant::now();
        file.write_all_at(bytes, offset)?;
        // The file's times are those of the write's start. Collective readers may have kept stripes since.
        if started.elapsed() > TICK / 4 {
            let _ = fs::futimens(&file, &TOUCH);
        }
        Ok(())
    }

    /// An epoch cannot be undone, so it must not ask for a length that the backing will never allow.
    fn check_len(&self, file: &File, view: &View, len: u64) -> Result<()> {
        if len > view.len() && fs::seek(file, SeekFrom::Start(len)).is_err() {
            return Err(Errno::FBIG.into());
        }
        Ok(())
    }

    pub(super) fn set_size(
        &self,
        caller: &Caller,
        node: &Node,
        handle: Option<u64>,
        len: u64,
    ) -> Result<()> {
        let Some(handle) = handle.map(|handle| self.handle(handle)).transpose()? else {
            return self.truncate(
                caller,
                node,
                &self.open_for(caller, node, OFlags::WRONLY)?.into(),
                len,
            );
        };
        // Fortran ends a file at its own position, which with a shared pointer is not the file's end.
        let shared = handle.rule.pointer == Pointer::Shared && handle.stream().is_some();
        if handle.floor.swap(len, Relaxed) == len && shared && len > 0 {
            return Ok(());
        }
        self.truncate(caller, node, &self.current(caller, &handle)?.0, len)
    }

    pub(super) fn truncate(
        &self,
        caller: &Caller,
        node: &Node,
        file: &File,
        len: u64,
    ) -> Result<()> {
        self.call_has_returned(caller, node);
        let view = self.view(node, stat_at(file, "")?, true)?;
        self.keeping_pointer(caller, node, (file, &view), len, |caller| {
            self.set_len(caller, node, file, &view, len)
        })
    }

    fn set_len(
        &self,
        caller: &Caller,
        node: &Node,
        file: &File,
        view: &View,
        len: u64,
    ) -> Result<()> {
        if view.listing.head().is_some() {
            self.check_len(file, view, len)?;
            if self.edit(caller, node, file, view, Edit::Truncate(len))? {
                return Ok(());
            }
        }
        Ok(fs::ftruncate(file, len)?)
    }

    pub fn fallocate(
        &self,
        caller: &Caller,
        handle: u64,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
    ) -> Result<()> {
        let (handle, end) = (self.handle(handle)?, offset + len);
        let (file, view) = self.up_to(caller, &handle, end)?;
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        if !view.listing.is_active() {
            if zeroes {
                note_overwritten(&handle, offset, end);
            }
            return Ok(fs::fallocate(&file, mode, offset, len)?);
        }
        if zeroes {
            let (zeros, end) = (vec![0; MAX_BLOCK as usize], end.min(view.len()));
            for at in (offset..end).step_by(zeros.len()) {
                self.write_at(caller, &handle, at, &zeros[..MAX_BLOCK.min(end - at) as usize])?;
            }
        } else {
            fs::fallocate(&file, FallocateFlags::KEEP_SIZE, offset, len)?;
        }
        if end > view.len() && !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.check_len(&file, &view, end)?;
            if !self.edit(caller, &handle.node, &file, &view, Edit::Extend(end))? {
                fs::fallocate(&file, mode, offset, len)?;
            }
        }
        Ok(())
    }

    /// `SEEK_DATA` or `SEEK_HOLE`.
    pub fn seek(&self, caller: &Caller, handle: u64, offset: u64, hole: bool) -> Result<u64> {
        let (file, view) = self.up_to(caller, &*self.handle(handle)?, u64::MAX)?;
        if offset >= view.len() {
            return Err(Errno::NXIO.into());
        }
        Ok(fs::seek(&file, if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) })?
            .min(view.len()))
    }
}

/// The index hears of it when the handle closes, so that `plait verify` does not report damage.
fn note_overwritten(handle: &Handle, start: u64, end: u64) {
    if start < handle.indexed {
        let mut range = handle.overwritten.lock();
        *range = Some(
            range.take().map_or(start..end, |range| range.start.min(start)..range.end.max(end)),
        );
    }
}
