//! A pulse: a word of shared memory from which other processes see, with no system call, that a thread
//! lives. It is a robust futex, which the kernel marks when the thread ends in any way.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::ptr::null_mut;
use std::sync::mpsc::sync_channel;

use plaitfs_engine::Result;
use plaitfs_engine::backing::fd_path;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// The kernel's `robust_list_head`, and then the one entry of its circular list.
#[derive(Default)]
#[repr(C)]
struct List {
    first: usize,
    /// From an entry to its word.
    offset: usize,
    pending: usize,
    entry: usize,
}

/// Runs a job on a new thread, and gives a file that begins with its pulse and cannot be written.
pub fn spawn(name: &str, job: impl FnOnce() + Send + 'static) -> Result<File> {
    let (sender, started) = sync_channel(1);
    std::thread::Builder::new().name(name.into()).spawn(move || {
        let _ = sender.send(beat());
        job();
    })?;
    started.recv().map_err(|_| Errno::IO)?
}

/// The list and the mapping are never freed, since the kernel reads them after the thread's last step.
fn beat() -> Result<File> {
    let file = File::from(memfd_create("plait-pulse", MemfdFlags::CLOEXEC)?);
    file.write_all_at(&rustix::thread::gettid().as_raw_pid().to_ne_bytes(), 0)?;
    file.set_permissions(Permissions::from_mode(0o400))?;
    let (list, both) = (Box::leak(Box::<List>::default()), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new.
    let word = unsafe { mmap(null_mut(), size_of::<u32>(), both, MapFlags::SHARED, &file, 0) }?;
    let (head, entry) = (&raw const *list as usize, &raw const list.entry as usize);
    *list =
        List { first: entry, offset: (word as usize).wrapping_sub(entry), pending: 0, entry: head };
    // SAFETY: the list lasts. It replaces libc's, for a thread that locks no robust mutex.
    if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, 3 * size_of::<usize>()) }
        != 0
    {
        // Writers then take the daemon for dead, and go through the kernel.
        file.write_all_at(&[0; 4], 0)?;
    }
    Ok(File::open(fd_path(&file))?)
}
