//! Reads through the stripes that the ranks share.

use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use plaitfs_engine::Result;
use plaitfs_engine::backing::Anchor;
use plaitfs_engine::protocol::{Command, Edition, STRIPE, StripeRead};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::Files;
use crate::fs::Caller;
use crate::fs::names::View;

/// The pages that are looked at to see whether a file is cached.
const SAMPLES: usize = 64;

/// Whether a handle's reads are collective.
pub struct Choice {
    wanted: AtomicBool,
    /// This node had the whole file in memory at the first read, so there is no backing to spare.
    cached: OnceLock<bool>,
}

impl Choice {
    pub fn new(wanted: bool) -> Self {
        Self { wanted: wanted.into(), cached: OnceLock::new() }
    }

    pub fn want(&self) {
        self.wanted.store(true, Relaxed);
    }

    pub fn is_direct(&self) -> bool {
        !self.wanted.load(Relaxed) || self.cached.get() == Some(&true)
    }

    pub fn decide(&self, file: &File, len: u64) -> bool {
        self.wanted.load(Relaxed) && !self.cached.get_or_init(|| is_cached(file, len as usize))
    }
}

/// It reads nothing, since that would start the kernel reading ahead.
fn is_cached(file: &File, len: usize) -> bool {
    let (page, anywhere) = (rustix::param::page_size(), std::ptr::null_mut());
    // To one who may not write to a file, the kernel says that all is cached, even far past the end.
    let beyond = len + (1 << 30);
    // SAFETY: the mapping is new, is never touched, and goes before this returns. One page takes one flag.
    unsafe {
        let mapped = mmap(anywhere, beyond + 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0);
        let Ok(start) = mapped else { return false };
        let has = |offset: usize| {
            let mut flag = 0;
            libc::mincore(start.byte_add(offset / page * page), 1, &mut flag) == 0 && flag & 1 == 1
        };
        let mut samples = (0..=SAMPLES).map(|at| len.saturating_sub(1) / SAMPLES * at);
        let cached = !has(beyond) && samples.all(has);
        let _ = munmap(start, beyond + 1);
        cached
    }
}

impl Files {
    /// Fills a start of `buffer`, which must lie within the file. The rest is to be read directly.
    pub(super) fn read_stripes(
        &self,
        caller: &Caller,
        file: &File,
        view: &View,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let (stat, head) = (&view.stat, view.listing.head());
        let edition = Edition {
            inode: stat.stx_ino,
            len: view.len(),
            changed: (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec),
            epoch: head.map(|head| (head.epoch, head.is_finished())),
        };
        let shared = !view.node.foreign && self.names.ensure_shared(&view.node, file).is_ok();
        let mut filled = 0;
        while filled < buffer.len() && shared {
            let (at, bytes) = (offset + filled as u64, Arc::new(OnceLock::new()));
            let fd = Some(Arc::new(file.try_clone()?.into()));
            let anchor = Anchor { fd, ..self.names.anchor(file, view)? };
            let lagging = self.names.backing().has_stale_attributes();
            let wanted =
                StripeRead { anchor, edition, number: at / STRIPE, lagging, bytes: bytes.clone() };
            if let Err(error) = self.waits.command(caller, Command::Stripe(wanted))
                && error.errno() == Errno::INTR
            {
                return Err(error);
            }
            let found = bytes.get().and_then(|bytes| bytes.get((at % STRIPE) as usize..));
            let Some(found) = found.filter(|found| !found.is_empty()) else { break };
            let len = found.len().min(buffer.len() - filled);
            buffer[filled..][..len].copy_from_slice(&found[..len]);
            filled += len;
        }
        Ok(filled)
    }
}
