//! Reads through the stripes that the ranks share.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use plaitfs_engine::Result;
use plaitfs_engine::backing::Anchor;
use plaitfs_engine::protocol::{Command, Edition, STRIPE, StripeRead};
use rustix::io::Errno;

use super::Files;
use crate::fs::Caller;
use crate::fs::names::View;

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
