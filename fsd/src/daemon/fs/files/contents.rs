//! Reading, and changing a file's contents.
//!
//! [`access`] chooses which of them go straight to the backing.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use plaitfs_engine::backing::{TOUCH, read_into};
use plaitfs_engine::protocol::{Command, Edit, MAX_BLOCK, Outcome, TICK};
use plaitfs_engine::{Error, Result, access};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::{Files, Handle};
use crate::fs::Caller;
use crate::fs::appends::{Piece, Way};
use crate::fs::names::{Node, View};
use crate::fs::waits::unless_unmerged;

impl Files {
    /// Fills as much of `buffer` as the file has, and gives the count. A `paged` read is for the kernel's
    /// cache, which takes a short count for the end of the file.
    pub fn read(
        &self,
        caller: &Caller,
        handle: &Handle,
        offset: u64,
        buffer: &mut [u8],
        paged: bool,
    ) -> Result<usize> {
        let (file, view, merged) = match self.at_rest(handle) {
            Some((file, view)) => (file, view, Ok(())),
            None => self.up_to(caller, handle, offset.saturating_add(buffer.len() as u64))?,
        };
        if paged || offset >= view.len() {
            merged?;
        }
        let wanted = view.len().saturating_sub(offset).min(buffer.len() as u64) as usize;
        handle
            .appender
            .cursor
            .iter()
            .for_each(|it| it.has_read(offset + wanted as u64, view.len()));
        let mut filled = 0;
        if handle.collective.decide(&file, view.len()) {
            filled = self.read_stripes(caller, &file, &view, offset, &mut buffer[..wanted])?;
        }
        Ok(filled + read_into(&file, &mut buffer[filled..wanted], offset + filled as u64)?)
    }

    /// The handle's file, if it plainly has nothing to merge, and its state is of no other use to a read.
    fn at_rest(&self, handle: &Handle) -> Option<(Arc<File>, View)> {
        let file = handle.file.lock().clone().filter(|_| handle.collective.is_direct())?;
        self.names.view_at_rest(&handle.node, &file).map(|view| (file, view))
    }

    /// A failure shows in the size, and so reaches the reader when it gets there.
    pub fn merge_for_reader(&self, caller: &Caller, handle: u64) -> Result<()> {
        let reader = self.handle(handle).ok().filter(|handle| handle.reads());
        reader.map_or(Ok(()), |handle| self.up_to(caller, &handle, u64::MAX).map(drop))
    }

    /// The handle's file, merged first if it does not yet reach `end`. If the merge failed, what is
    /// written may be used, but its end is not the file's.
    pub fn up_to(
        &self,
        caller: &Caller,
        handle: &Handle,
        end: u64,
    ) -> Result<(Arc<File>, View, Result<()>)> {
        let (file, view) = self.whole(caller, handle)?;
        if end <= view.len() || !view.listing.is_active() {
            return Ok((file, view, Ok(())));
        }
        self.appends.seal(caller, &handle.appender);
        let merged = self.merge_to_read(caller, &view);
        unless_unmerged(merged.clone())?;
        self.names.backing().refresh(&file)?;
        let (file, view) = self.whole(caller, handle)?;
        Ok((file, view, merged))
    }

    fn whole(&self, caller: &Caller, handle: &Handle) -> Result<(Arc<File>, View)> {
        let (file, view) = self.current(caller, handle)?;
        view.ensure_whole().map(|()| (file, view))
    }

    /// Says whether the edit was made. If not, the file has no state, and the caller edits it directly.
    fn edit(&self, caller: &Caller, file: &File, view: &View, edit: Edit) -> Result<bool> {
        let empties = matches!(edit, Edit::Truncate(0));
        if self.waits.command(caller, Command::Edit(self.names.anchor(file, view)?, edit))?
            == Outcome::Done
        {
            return Ok(true);
        }
        let now = self.names.fresh_view(&view.node, file)?;
        if !access::is_unmanaged(&view.listing, &now.listing, now.links() > 0) {
            return Err(Error::new(Errno::IO, "the backing hid the file's state"));
        }
        if !empties {
            now.ensure_whole()?;
        }
        Ok(false)
    }

    pub fn write(&self, caller: &Caller, piece: &Piece<impl AsRef<[u8]>>) -> Result<()> {
        let handle = &*self.handle(piece.handle)?;
        let (mut way, current) = (piece.way(&handle.appender), || self.current(caller, handle));
        let mut write = || {
            if piece.drop_privileges {
                if self.names.is_site_wide() && !matches!(way, Way::Append(_)) {
                    // Another rank may have changed the mode, and the backing lets root's writes keep it.
                    current()?;
                }
                self.names.drop_privileges(&handle.node)?;
            }
            let bytes = piece.bytes.as_ref();
            loop {
                way = match way {
                    Way::Positional => return self.write_at(caller, handle, piece.offset, bytes),
                    Way::Turn => self.turn(caller, handle, piece.offset + bytes.len() as u64)?,
                    Way::Append(stretches) => {
                        if self.appends.append(
                            caller,
                            &handle.appender,
                            (piece, stretches),
                            current,
                        )? {
                            return Ok(());
                        }
                        self.reconsider(caller, handle)?
                    }
                }
            }
        };
        let written = write();
        let appends = matches!(way, Way::Append(_));
        if written.is_err() || !appends {
            self.appends.call_has_returned(caller, &handle.node);
        }
        written?;
        // The kernel sends no fsync for a direct write. A piece with more to come is synced with the last.
        if piece.is_synchronous() && !(appends && self.appends.is_in_call(&handle.node)) {
            self.sync(caller, handle, true)?;
        }
        Ok(())
    }

    fn write_at(&self, caller: &Caller, handle: &Handle, offset: u64, bytes: &[u8]) -> Result<()> {
        let (file, view) = self.whole(caller, handle)?;
        let end = offset + bytes.len() as u64;
        self.look_for_clash(handle, (&file, &view), offset, bytes);
        if access::write_is_epoch(&view.listing) {
            self.check_len(&file, &view, end)?;
            let edit = Edit::Overwrite { offset, bytes: Bytes::copy_from_slice(bytes) };
            if self.edit(caller, &file, &view, edit)? {
                return Ok(());
            }
        }
        self.waits.ensure_awaited(caller)?;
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
        match (len > view.len()).then(|| fs::seek(file, SeekFrom::Start(len))) {
            Some(Err(Errno::INVAL | Errno::OVERFLOW)) => Err(Errno::FBIG.into()),
            sought => Ok(sought.transpose().map(drop)?),
        }
    }

    pub(super) fn set_size(
        &self,
        caller: &Caller,
        node: &Arc<Node>,
        handle: Option<u64>,
        len: u64,
    ) -> Result<()> {
        let Some(handle) = handle.map(|handle| self.handle(handle)).transpose()? else {
            let file = self.names.open_for(caller, node, OFlags::WRONLY)?;
            return self.truncate(caller, node, &file.into(), len);
        };
        let cursor = handle.appender.cursor.as_ref();
        let is_edited = |last| self.appends.was_edited(&handle.appender, last, len..u64::MAX);
        match cursor.map_or(Some(Way::Positional), |cursor| cursor.way_to_truncate(len, is_edited))
        {
            None => return Ok(()),
            Some(Way::Turn) => _ = self.turn(caller, &handle, len)?,
            Some(_) => {}
        }
        self.truncate(caller, node, &self.current(caller, &handle)?.0, len)?;
        cursor.inspect(|cursor| cursor.restart(len));
        handle.frontier.store(len, Relaxed);
        Ok(())
    }

    pub fn truncate(&self, caller: &Caller, node: &Arc<Node>, file: &File, len: u64) -> Result<()> {
        self.appends.call_has_returned(caller, node);
        let view = self.names.fresh_view(node, file)?;
        self.names.keeping_pointer(caller, file, &view, len, |caller| {
            self.set_len(caller, file, &view, len)
        })
    }

    fn set_len(&self, caller: &Caller, file: &File, view: &View, len: u64) -> Result<()> {
        if len > 0 {
            view.ensure_whole()?;
        }
        if access::truncation_is_epoch(&view.listing) {
            self.check_len(file, view, len)?;
            if self.edit(caller, file, view, Edit::Truncate(len))? {
                return Ok(());
            }
        }
        self.waits.ensure_awaited(caller)?;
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
        let (file, view, merged) = self.up_to(caller, &handle, end)?;
        merged?;
        self.waits.ensure_awaited(caller)?;
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        if !access::write_is_epoch(&view.listing) {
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
            if !self.edit(caller, &file, &view, Edit::Extend(end))? {
                fs::fallocate(&file, mode, offset, len)?;
            }
        }
        Ok(())
    }

    /// `SEEK_DATA` or `SEEK_HOLE`.
    pub fn seek(&self, caller: &Caller, handle: u64, offset: u64, hole: bool) -> Result<u64> {
        let (file, view, merged) = self.up_to(caller, &*self.handle(handle)?, u64::MAX)?;
        let from = if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
        match if offset < view.len() { fs::seek(&file, from) } else { Err(Errno::NXIO) } {
            Ok(found) if found < view.len() => Ok(found),
            found => merged.and_then(|()| Ok(found?.min(view.len()))),
        }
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
