//! `.plait/take`: a mirror of the mount in which reading a file takes its next line.

use std::collections::VecDeque;
use std::io::Read;

use plaitfs_client::Amount;
use plaitfs_client::wire::Span;
use plaitfs_engine::Result;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::takes::truncated;
use super::{Sharing, state};
use crate::fs::Caller;
use crate::fs::files::{Handle, Opened};

const LONGEST_PIECE: u64 = 1 << 20;

/// The line that a handle has taken.
#[derive(Default)]
pub struct Line {
    /// What its reader is to get next.
    ready: VecDeque<u8>,
    /// Of a long line: the offsets that are still to be read from the file.
    rest: Span,
}

impl Sharing {
    pub fn open_queue(&self, caller: &Caller, mirror: u64, flags: OFlags) -> Result<Opened> {
        if flags & (OFlags::RWMODE | OFlags::TRUNC) != OFlags::RDONLY {
            return Err(Errno::ROFS.into());
        }
        let opened = self.files.open(caller, self.names.shown(mirror), OFlags::RDONLY, false)?;
        state(&*self.files.handle(opened.handle)?).line.get_or_init(Default::default);
        Ok(opened)
    }

    /// Gives at most one line, however much is asked for. None if the handle is not on a queue.
    pub fn read_queue(
        &self,
        caller: &Caller,
        handle: &Handle,
        buffer: &mut [u8],
    ) -> Option<Result<usize>> {
        let line = &mut *state(handle).line.get()?.lock();
        let filled =
            if line.ready.is_empty() { self.fill_line(caller, handle, line) } else { Ok(()) };
        Some(filled.and_then(|()| Ok(line.ready.read(buffer)?)))
    }

    fn fill_line(&self, caller: &Caller, handle: &Handle, line: &mut Line) -> Result<()> {
        self.ensure_own_pointer(caller, handle)?;
        let (mut rest, mut bytes) = (std::mem::take(&mut line.rest), Vec::new());
        if rest.start == rest.end {
            (rest, bytes) = self.take_next(caller, handle, Amount::Lines(1), None)?;
        }
        if let Some(era) = rest.era {
            bytes.resize((rest.end - rest.start).min(LONGEST_PIECE) as usize, 0);
            if self.files.read(&caller.steadfast(), handle, rest.start, &mut bytes, false)?
                < bytes.len()
            {
                return Err(truncated());
            }
            self.check_era(caller, handle, era)?;
        }
        rest.start += bytes.len() as u64;
        // The shell's `read` would drop a last line that has no newline.
        if rest.start == rest.end && bytes.last().is_some_and(|last| *last != b'\n') {
            bytes.push(b'\n');
        }
        *line = Line { ready: bytes.into(), rest };
        Ok(())
    }
}
