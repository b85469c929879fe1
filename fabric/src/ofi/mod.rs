//! Safe wrappers around libfabric. All of the crate's `unsafe` is in this module.

mod buffers;
mod endpoint;
mod provider;
mod queue;

use std::{
    ffi::{CStr, c_int},
    ptr,
};

use plaitfs_libfabric_sys as sys;
use rustix::mm::{MapFlags, MlockFlags, ProtFlags, mlock_with, mmap_anonymous, munmap};

use crate::Error;
pub(crate) use endpoint::{Destination, Endpoint};
pub(crate) use provider::Provider;

/// Restores the default action of the signals that some builds of libfabric catch before `main`.
/// Call it before installing any handler of your own.
pub fn reset_signal_handlers() {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    for signal in [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Returns freed heap to the system. glibc keeps what large messages once took for ever.
pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only touches memory that is free, under the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Whether the kernel would let this process lock so many bytes. None are touched.
pub(crate) fn may_lock(bytes: usize) -> bool {
    // SAFETY: the mapping is new, and nothing refers to it.
    unsafe {
        let kind = MapFlags::PRIVATE | MapFlags::NORESERVE;
        mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::READ, kind).is_ok_and(|memory| {
            let locked = mlock_with(memory, bytes, MlockFlags::ONFAULT);
            munmap(memory, bytes).and(locked).is_ok()
        })
    }
}

fn check(call: &str, status: c_int) -> Result<(), Error> {
    if status >= 0 {
        return Ok(());
    }
    if status == -libc::EADDRINUSE {
        return Err(Error::PortInUse);
    }
    // SAFETY: `fi_strerror` returns a terminated string for any number.
    let cause = unsafe { CStr::from_ptr(sys::fi_strerror(-status)) };
    Err(Error::system(format!("call {call}"), cause.to_string_lossy()))
}

/// An open libfabric object, closed on drop. `T` is one of the `fid_*` structures.
struct Object<T>(*mut T);

// SAFETY: libfabric objects belong to no thread, and this is not `Sync`, as FI_THREAD_DOMAIN asks.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    fn open(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self, Error> {
        let mut object = ptr::null_mut();
        check(call, open(&raw mut object))?;
        Ok(Self(object))
    }

    /// Every `fid_*` structure starts with its `fid`.
    fn fid(&self) -> *mut sys::fid {
        self.0.cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and its owner has closed those that depend on it.
        unsafe { sys::fi_close(self.fid()) };
    }
}
