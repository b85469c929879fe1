//! `.plait/take`: a mirror of the mount in which reading a file takes its next line.
//!
//! Its directories list nothing, so that no walk can find a queue and empty it.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io::Read;

use parking_lot::Mutex;
use plaitfs_client::Amount;
use plaitfs_client::wire::Span;
use plaitfs_engine::Result;
use plaitfs_engine::format::layout::STATE_DIR;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::takes::truncated;
use crate::fs::attrs::kind;
use crate::fs::handles::{Handle, Opened};
use crate::fs::nodes::ROOT;
use crate::fs::{Attr, Caller, Fs};

/// A mirror's node is that of its original with these bits flipped, which takes it far from real ones.
const FLIP: u64 = 0x7a4e << 48;
/// `.plait` itself, which has no original.
const STATE: u64 = FLIP;

const LONGEST_PIECE: u64 = 1 << 20;

/// The mirrors that the kernel knows, with the lookups that it has yet to forget.
#[derive(Default)]
pub struct Mirrors(Mutex<HashMap<u64, u64>>);

/// The line that a handle has taken.
#[derive(Default)]
pub struct Line {
    /// What its reader is to get next.
    ready: VecDeque<u8>,
    /// Of a long line: the offsets that are still to be read from the file.
    rest: Span,
}

impl Mirrors {
    /// The node whose attributes a mirror shows. None if this is no mirror.
    pub fn original(&self, id: u64) -> Option<u64> {
        self.0.lock().contains_key(&id).then_some(if id == STATE { ROOT } else { id ^ FLIP })
    }

    /// Gives the node whose lookups are to be forgotten.
    pub fn forget(&self, id: u64, count: u64) -> u64 {
        let original = self.original(id).unwrap_or(id);
        let mut known = self.0.lock();
        if let Some(lookups) = known.get_mut(&id) {
            *lookups = lookups.saturating_sub(count);
            if *lookups == 0 {
                known.remove(&id);
            }
        }
        original
    }
}

fn mirrored(id: u64, Attr { mut stat, .. }: Attr) -> Attr {
    stat.stx_mode &= !0o7222;
    (stat.stx_size, stat.stx_blocks, stat.stx_nlink) = (0, 0, 1);
    Attr { id, stat }
}

impl Fs {
    pub fn is_mirror(&self, id: u64) -> bool {
        self.nodes.mirrors.original(id).is_some()
    }

    /// None if the name has nothing to do with mirrors.
    pub(in crate::fs) fn lookup_mirror(&self, parent: u64, name: &OsStr) -> Option<Result<Attr>> {
        let found = match self.nodes.mirrors.original(parent) {
            None if parent == ROOT && name == STATE_DIR => {
                self.getattr(ROOT).map(|top| mirrored(STATE, top))
            }
            None => return None,
            Some(_) if parent == STATE && name != "take" => Err(Errno::NOENT.into()),
            Some(_) if parent == STATE => self.getattr(ROOT).map(|top| mirrored(ROOT ^ FLIP, top)),
            Some(dir) => self.lookup_real(dir, name).and_then(|attr| match kind(&attr.stat) {
                FileType::RegularFile | FileType::Directory => Ok(mirrored(attr.id ^ FLIP, attr)),
                // A link could lead out to the file itself, of which every node would read all.
                other => {
                    self.nodes.forget(attr.id, 1);
                    Err(if other == FileType::Symlink { Errno::LOOP } else { Errno::NXIO }.into())
                }
            }),
        };
        Some(found.inspect(|attr| *self.nodes.mirrors.0.lock().entry(attr.id).or_default() += 1))
    }

    pub(in crate::fs) fn mirror_attr(&self, id: u64) -> Option<Result<Attr>> {
        Some(self.getattr(self.nodes.mirrors.original(id)?).map(|attr| mirrored(id, attr)))
    }

    pub(in crate::fs) fn open_queue(
        &self,
        caller: &Caller,
        original: u64,
        flags: OFlags,
    ) -> Result<Opened> {
        if flags & (OFlags::RWMODE | OFlags::TRUNC) != OFlags::RDONLY {
            return Err(Errno::ROFS.into());
        }
        let opened = self.open(caller, original, OFlags::RDONLY, false)?;
        self.handle(opened.handle)?.role.line.get_or_init(Default::default);
        Ok(opened)
    }

    /// Gives at most one line, however much is asked for. None if the handle is not on a queue.
    pub(in crate::fs) fn read_queue(
        &self,
        caller: &Caller,
        handle: &Handle,
        buffer: &mut [u8],
    ) -> Option<Result<usize>> {
        let line = &mut *handle.role.line.get()?.lock();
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
            if self.read_file(&caller.steadfast(), handle, rest.start, &mut bytes, false)?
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
