//! This process's MPI handles that may write to a file on a mount, whether they are served or not.
//!
//! A write through one may move the end of the file, which another then cannot take for its pointer.

use core::ffi::c_char;

use super::sys::{AT_FDCWD, Mutex, STATX_INO};
use crate::shim::sys::{Statx, statx};

const MAX_HANDLES: usize = 1024;

/// A handle, or 0 for a free place, and its file's inode. Two mounts may show one file, so the device is left out.
static HANDLES: Mutex<[(usize, u64); MAX_HANDLES]> = Mutex::new([(0, 0); _]);

/// Notes a new handle, and passes the file's others to `each`.
///
/// # Safety
/// The path must end in a NUL.
pub unsafe fn enter(handle: usize, path: *const c_char, each: impl FnMut(usize)) {
    let mut stat = Statx::default();
    // SAFETY: the caller's promise.
    unsafe { statx(AT_FDCWD, path, 0, STATX_INO, &mut stat) };
    let before = HANDLES.with(|all| {
        let before = *all;
        all.iter_mut().filter(|it| it.0 == 0).take(1).for_each(|it| *it = (handle, stat.inode));
        before
    });
    before.iter().filter(|it| it.0 != 0 && it.1 == stat.inode).map(|it| it.0).for_each(each);
}

pub fn leave(handle: usize) {
    HANDLES.with(|all| all.iter_mut().filter(|it| it.0 == handle).for_each(|it| *it = (0, 0)));
}

/// False also for a handle that there was no room to note.
pub fn is_alone(handle: usize) -> bool {
    HANDLES.with(|all| {
        let own = all.iter().find(|it| it.0 == handle);
        own.is_some_and(|own| all.iter().filter(|it| it.0 != 0 && it.1 == own.1).count() == 1)
    })
}
