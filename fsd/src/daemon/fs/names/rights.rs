//! On a site-wide mount, acts on the backing as the user who asked.
//!
//! The kernel's checks are not enough. It leaves `system.*` attributes to the filesystem, judges by
//! owners and names that another rank may have changed since, and cannot read the backing's own kind of ACL.

use std::os::unix::fs::MetadataExt;

use plaitfs_engine::Result;
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, Gid, capabilities, set_capabilities, set_thread_groups,
};

use super::Names;
use crate::fs::Caller;

/// What a caller may do, beyond what its user and group ids allow.
pub struct Rights {
    groups: Vec<Gid>,
    capabilities: CapabilitySet,
}

/// While this lives, the calling thread alone uses a caller's identity for files.
struct Borrowed(CapabilitySets);

/// Says whether it took effect, which only a second call shows.
fn set_file_ids(uid: u32, gid: u32) -> bool {
    // SAFETY: these calls take plain numbers, and change only the calling thread.
    let set = || unsafe { (libc::setfsgid(gid) as u32, libc::setfsuid(uid) as u32) };
    set();
    set() == (gid, uid)
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        set_file_ids(0, 0);
        set_capabilities(None, self.0).expect("a thread may take back what it is permitted");
        let _ = set_thread_groups(&[]);
    }
}

impl Caller {
    /// None if `/proc` does not show the thread, or shows other ids than the request has.
    pub(super) fn rights(&self) -> Option<Rights> {
        let status = self.status()?;
        let for_files = |field| status.get(field)?.split_whitespace().nth(3)?.parse().ok();
        if (for_files("Uid")?, for_files("Gid")?) != (self.uid, self.gid) {
            return None;
        }
        let groups = status.get("Groups")?.split_whitespace();
        let groups =
            groups.map(|gid| gid.parse().ok().map(Gid::from_raw)).collect::<Option<_>>()?;
        // Anyone can have every capability in a user namespace of their own.
        let namespace =
            |of: &str| Some(std::fs::metadata(format!("/proc/{of}/ns/user")).ok()?.ino());
        let held = status.mask("CapEff")?;
        let counts = held != 0 && namespace(&self.thread.to_string()) == namespace("self");
        let capabilities = CapabilitySet::from_bits_retain(if counts { held } else { 0 });
        Some(Rights { groups, capabilities })
    }

    /// Runs `act` on this thread with the caller's ids. Without its `rights`, only root has any.
    pub(super) fn acting<T>(
        &self,
        rights: Option<Rights>,
        act: impl FnOnce() -> rustix::io::Result<T>,
    ) -> Result<T> {
        let own = capabilities(None)?;
        let Rights { groups, capabilities } = rights.unwrap_or(Rights {
            groups: Vec::new(),
            capabilities: if self.uid == 0 { own.effective } else { CapabilitySet::empty() },
        });
        set_thread_groups(&groups)?;
        let _borrowed = Borrowed(own);
        if !set_file_ids(self.uid, self.gid) {
            return Err(Errno::PERM.into());
        }
        // Changing ids drops only some capabilities, and leaves `CAP_SYS_ADMIN` and `CAP_SETFCAP`.
        set_capabilities(None, CapabilitySets { effective: capabilities & own.effective, ..own })?;
        Ok(act()?)
    }
}

impl Names {
    pub(super) fn as_caller<T>(
        &self,
        caller: &Caller,
        act: impl FnOnce() -> rustix::io::Result<T>,
    ) -> Result<T> {
        if self.site_wide { caller.acting(caller.rights(), act) } else { Ok(act()?) }
    }

    /// Whether the daemon may do what the caller may not.
    pub(super) fn outranks(&self, caller: &Caller) -> bool {
        self.site_wide && caller.uid != 0
    }
}
