//! Chooses between a lane and the kernel for each write.

use core::ffi::c_int;

use super::descriptors::{self, Attached, Entry, State};
use super::lanes::{self, Lanes};
use super::real;
use super::sys::{self, IoVec, O_ACCMODE, O_APPEND, O_DSYNC, O_WRONLY};
use plaitfs_lanes::ring::MAX_RECORD;

/// A descriptor is examined after this many writes, so a short-lived one costs nothing; then after twice
/// as many, and so on up to the longest pause.
const FIRST_LOOK: u32 = 8;
const LONGEST_PAUSE: u32 = 1024;
/// How often one write asks the daemon for a slot, or for room.
const ATTEMPTS: u32 = 3;

/// Counts a write, and says whether the library has nothing more to do with it. The caller can then
/// jump to libc: a return through one more frame after the system call costs 2% of a small write.
#[inline]
pub fn passes(fd: c_int) -> bool {
    let Some(entry) = descriptors::entry(fd) else { return true };
    let State::Plain(writes) = entry.get() else { return false };
    let writes = writes.wrapping_add(1);
    entry.set_plain(writes);
    writes < FIRST_LOOK || !(writes.is_power_of_two() || writes.is_multiple_of(LONGEST_PAUSE))
}

/// # Safety
/// The buffers must be as `writev` requires.
#[inline(never)]
pub unsafe fn append(
    fd: c_int,
    buffers: *const IoVec,
    count: c_int,
    through_kernel: impl FnOnce() -> isize,
) -> isize {
    let Some(entry) = descriptors::entry(fd) else { return through_kernel() };
    if let State::Plain(_) = entry.get() {
        let written = through_kernel();
        // The daemon tells processes apart by what it has just learnt from this write.
        if written > 0 {
            first_look(fd, entry);
        }
        return written;
    }
    // SAFETY: the caller's promise. No frame here has anything to drop if the thread is cancelled.
    let taken = unsafe {
        sys::pthread_testcancel();
        measure(buffers, count).filter(|(buffers, len)| bypass(fd, entry, buffers, *len))
    };
    taken.map_or_else(through_kernel, |(_, len)| len as isize)
}

/// The buffers and their total length, if they suit a lane.
unsafe fn measure<'a>(buffers: *const IoVec, count: c_int) -> Option<(&'a [IoVec], usize)> {
    if buffers.is_null() || !(1..=sys::UIO_MAXIOV).contains(&count) {
        return None;
    }
    // SAFETY: the caller's promise.
    let buffers = unsafe { core::slice::from_raw_parts(buffers, count as usize) };
    let len = buffers.iter().try_fold(0_usize, |sum, buffer| {
        sum.checked_add(buffer.len).filter(|_| !buffer.base.is_null() || buffer.len == 0)
    })?;
    (1..=MAX_RECORD).contains(&len).then_some((buffers, len))
}

#[inline]
unsafe fn bypass(fd: c_int, entry: &Entry, buffers: &[IoVec], len: usize) -> bool {
    let fill = |mut place: *mut u8| {
        for buffer in buffers.iter().filter(|buffer| buffer.len > 0) {
            // SAFETY: the buffers can be read, and the ring has room for them all.
            unsafe { place.copy_from_nonoverlapping(buffer.base, buffer.len) };
            place = place.wrapping_add(buffer.len);
        }
    };
    let published = lanes::with(|lanes| {
        for attempt in 0..=ATTEMPTS {
            let before @ State::Attached(attached) = entry.get() else { break };
            let slot = (attached.slot, attached.token);
            if lanes
                .ring(attached.lane)
                .is_some_and(|ring| ring.publish(slot, sys::now(), len, fill))
            {
                if !attached.moved {
                    entry.change(before, State::Attached(Attached { moved: true, ..attached }));
                }
                return true;
            }
            if attempt < ATTEMPTS {
                renew(lanes, fd, entry, len);
            }
        }
        false
    });
    // If a handler has jumped out of the library, the lock is never free again.
    published.unwrap_or_else(|| {
        entry.set_plain(0);
        false
    })
}

#[cold]
fn first_look(fd: c_int, entry: &Entry) {
    sys::unnoticed(|| {
        let Some(device) = candidate(fd) else { return };
        lanes::with(|lanes| {
            // Other threads go on counting, and only a close counts down.
            if let Some(attached) = lanes.attach(fd, device, 0)
                && let before @ State::Plain(FIRST_LOOK..) = entry.get()
            {
                entry.change(before, State::Attached(attached));
            }
        });
    });
}

#[cold]
fn renew(lanes: &mut Lanes, fd: c_int, entry: &Entry, room: usize) {
    let before = entry.get();
    let attached = sys::unnoticed(|| lanes.attach(fd, candidate(fd)?, room));
    entry.change(before, attached.map_or(State::Plain(0), State::Attached));
}

fn flags(fd: c_int) -> c_int {
    // SAFETY: this command takes no argument.
    unsafe { real::fcntl::get()(fd, sys::F_GETFL) }
}

/// The device of a descriptor that may be a mount's, and whose writes need nothing of the kernel. One
/// that also reads needs its offset, and a limit on file sizes needs enforcing.
fn candidate(fd: c_int) -> Option<u32> {
    if flags(fd) & (O_ACCMODE | O_APPEND | O_DSYNC) != O_WRONLY | O_APPEND {
        return None;
    }
    let (mut stat, mut limits) = (sys::Statx::default(), [0; 2]);
    let how = sys::AT_EMPTY_PATH | sys::AT_STATX_DONT_SYNC;
    // SAFETY: the path ends in a NUL. On failure the mode stays zero.
    unsafe { sys::statx(fd, c"".as_ptr(), how, sys::STATX_TYPE, &mut stat) };
    let suits = stat.mode & sys::S_IFMT == sys::S_IFREG
        && stat.device_major == 0
        && sys::getrlimit(sys::RLIMIT_FSIZE, &mut limits) == 0
        && limits[0] == !0;
    (suits && descriptors::prepare_to_attach(fd)).then_some(stat.device_minor)
}

pub fn before_seek(fd: c_int, whence: c_int) {
    if descriptors::take_moved(fd) && whence == sys::SEEK_CUR {
        catch_up(fd);
    }
}

/// Moves the kernel's offset to where the appends would have left it.
fn catch_up(fd: c_int) {
    // SAFETY: it takes plain numbers.
    sys::unnoticed(|| unsafe { real::lseek::get()(fd, 0, sys::SEEK_END) });
}

/// A descriptor is about to lose `O_APPEND`, and so are its duplicates, whichever they are.
pub fn stop_appending(fd: c_int) {
    if descriptors::any_attached() && sys::unnoticed(|| flags(fd)) & O_APPEND != 0 {
        descriptors::forget_each(|fd, attached| {
            if attached.moved {
                catch_up(fd);
            }
            true
        });
    }
}
