//! On a site-wide mount, creates files as the user who asked, so that the backing gives them their
//! owner, group and quota in one step.

use plaitfs_engine::Result;
use rustix::thread::{Gid, set_thread_groups};

use super::{Caller, Fs};

/// While this lives, the calling thread alone uses a caller's identity for files.
struct Borrowed;

fn set_file_ids(uid: u32, gid: u32) {
    // SAFETY: these calls take plain numbers, and change only the calling thread.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        set_file_ids(0, 0);
        let _ = set_thread_groups(&[]);
    }
}

impl Fs {
    pub(super) fn as_caller<T>(
        &self,
        caller: &Caller,
        create: impl FnOnce() -> rustix::io::Result<T>,
    ) -> Result<T> {
        if !self.site_wide {
            return Ok(create()?);
        }
        let groups = caller.status("Groups").unwrap_or_default();
        let groups: Vec<Gid> = groups
            .split_whitespace()
            .filter_map(|gid| gid.parse().ok().map(Gid::from_raw))
            .collect();
        set_thread_groups(&groups)?;
        let _borrowed = Borrowed;
        set_file_ids(caller.uid, caller.gid);
        Ok(create()?)
    }
}
