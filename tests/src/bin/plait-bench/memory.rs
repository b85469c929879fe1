//! Keeps a virtual machine's free memory from going back to its host.
//!
//! Linux can report each free block of 2 MiB to the host, which then charges for the next touch of it.
//! That makes a write to the page cache ten times slower, for whichever side follows a pause.

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const BLOCK: usize = 2 << 20;
const MOST: u64 = 14 << 30;

/// Touches most of the free memory, and holds one page of each block while `job` runs. No block is then
/// wholly free, and the kernel hands out their other pages before it splits a whole one. Its compaction
/// undoes that over some minutes.
pub fn retain_during<T>(job: impl FnOnce() -> T) -> T {
    let system = rustix::system::sysinfo();
    let len = (system.freeram * u64::from(system.mem_unit) / 3 * 2).min(MOST) as usize;
    let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, nothing reads it, and all advice is for ranges within it.
    let start = unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE).unwrap();
        // A kernel without huge pages refuses this, and does not need it.
        let _ = madvise(start, len, Advice::LinuxNoHugepage);
        (0..len).step_by(page).for_each(|at| start.byte_add(at).cast::<u8>().write_volatile(1));
        for block in (0..len / BLOCK).map(|number| start.byte_add(number * BLOCK)) {
            madvise(block.byte_add(page), BLOCK - page, Advice::LinuxDontNeed).unwrap();
        }
        start
    };
    let outcome = job();
    // SAFETY: nothing else knows of the mapping.
    unsafe { munmap(start, len) }.unwrap();
    outcome
}
