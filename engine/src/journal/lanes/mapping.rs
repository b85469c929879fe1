//! Maps a lane, whose writer can shorten the file and so turn the daemon's next read into a `SIGBUS`.
//!
//! The handler puts zeros in place of the whole lane. They are no lane's header, so it is then given up.

use std::ffi::c_void;
use std::fs::File;
use std::ptr::{NonNull, null_mut};
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use plaitfs_lanes::ring::{MAPPED_LEN, Ring};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::MAX_LANES;
use crate::Result;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The address of each mapping, or zero.
static MAPPED: [AtomicUsize; MAX_LANES] = [const { AtomicUsize::new(0) }; MAX_LANES];

pub struct Mapping {
    ring: Ring,
    listed: Option<&'static AtomicUsize>,
}

extern "C" fn on_bus_error(signal: i32, info: &libc::siginfo_t, _: *mut c_void) {
    // SAFETY: every `SIGBUS` has this field.
    let address = unsafe { info.si_addr() } as usize;
    let mut bases = MAPPED.iter().map(|base| base.load(SeqCst)).filter(|base| *base != 0);
    let base = bases.find(|base| address.wrapping_sub(*base) < MAPPED_LEN);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the range is a lane's, whose bytes may change at any time anyway. These calls are
    // safe in a handler.
    unsafe {
        let blank = |base| mm::mmap_anonymous(base as _, MAPPED_LEN, READ_WRITE, flags).is_ok();
        if !base.is_some_and(blank) {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

impl Mapping {
    pub fn new(file: &File) -> Result<Self> {
        static HANDLER: Once = Once::new();
        // SAFETY: zeros are a valid `sigaction`, and the handler has the form that the flag asks for.
        HANDLER.call_once(|| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(libc::SIGBUS, &action, null_mut());
        });
        // SAFETY: the mapping is new, and lasts until this is dropped.
        let ring = unsafe {
            let base = mm::mmap(null_mut(), MAPPED_LEN, READ_WRITE, MapFlags::SHARED, file, 0)?;
            Ring::at(NonNull::new(base.cast()).ok_or(Errno::NOMEM)?)
        };
        let base = ring.base().as_ptr() as usize;
        let listed = MAPPED.iter().find(|it| it.compare_exchange(0, base, SeqCst, SeqCst).is_ok());
        let mapping = Self { ring, listed };
        Ok(listed.map(|_| mapping).ok_or(Errno::MFILE)?)
    }

    pub fn ring(&self) -> &Ring {
        &self.ring
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.listed.inspect(|listed| listed.store(0, SeqCst));
        // SAFETY: the ring is only ever borrowed from this.
        let _ = unsafe { mm::munmap(self.ring.base().as_ptr().cast(), MAPPED_LEN) };
    }
}
