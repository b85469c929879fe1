//! Brings C stdio's writes to the lanes.
//!
//! A stream does not call `write` or `lseek` through the dynamic linker. It does call them through a
//! table of functions that glibc exports, so the library puts its own there.

use core::ffi::{CStr, c_int, c_long, c_void};
use core::ops::RangeInclusive;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::sys::{self, IoVec, LoadedObject};
use super::{append, real};

/// The releases of glibc 2 in which a stream's write does nothing that [`write`] leaves out.
const FAMILIAR: RangeInclusive<u32> = 28..=41;
/// For streams of bytes, and of wide characters.
const TABLES: [&CStr; 2] = [c"_IO_file_jumps", c"_IO_wfile_jumps"];
const WRITE_SLOT: usize = 15;
const SEEK_SLOT: usize = 16;
/// The stream was opened with `c` in its mode, so no thread is cancelled in it.
const NOT_CANCELLABLE: c_int = 2;

/// The start of glibc's `FILE`, which is in its public headers.
#[repr(C)]
pub struct Stream {
    flags_and_pointers: [usize; 14],
    fd: c_int,
    more_flags: c_int,
    before_offset: [usize; 3],
    /// What the stream takes the descriptor's offset to be, or a negative number.
    offset: c_long,
}

/// Leaves an unfamiliar libc as it is, and a table that something else has changed.
pub fn start() {
    // SAFETY: the version is a constant string.
    let version = unsafe { CStr::from_ptr(sys::gnu_get_libc_version()) };
    if !(cfg!(target_endian = "little") && is_familiar(version.to_bytes())) {
        return;
    }
    let libcs = [real::_IO_file_write::find(), real::_IO_file_seek::find()];
    for name in TABLES {
        // SAFETY: the name ends in a NUL.
        let table = unsafe { sys::dlsym(sys::RTLD_NEXT, name.as_ptr()) }.cast::<*mut c_void>();
        if table.is_null() {
            continue;
        }
        // SAFETY: in these releases a table has 21 slots.
        let slots = [WRITE_SLOT, SEEK_SLOT].map(|at| unsafe { AtomicPtr::from_ptr(table.add(at)) });
        // Without the seek, `ftell` would miss what was written.
        if slots.map(|slot| slot.load(Relaxed)) == libcs && replace(slots[1], seek as _) {
            replace(slots[0], write as _);
        }
    }
}

fn is_familiar(version: &[u8]) -> bool {
    let [b'2', b'.', tens @ b'0'..=b'9', ones @ b'0'..=b'9'] = version else { return false };
    FAMILIAR.contains(&u32::from((tens - b'0') * 10 + (ones - b'0')))
}

/// Stores a function in a slot, whose page is left as protected as it was.
fn replace(slot: &AtomicPtr<c_void>, function: *mut c_void) -> bool {
    let len = sys::getpagesize() as usize;
    let page = slot.as_ptr().cast::<u8>().map_addr(|at| at & !(len - 1));
    let Some(before) = protection(slot.as_ptr().addr()) else { return false };
    // SAFETY: the page is libc's data, which stays readable.
    let protect = |how| unsafe { sys::mprotect(page, len, how) } == 0;
    protect(sys::PROT_READ | sys::PROT_WRITE) && {
        slot.store(function, Relaxed);
        protect(before);
        true
    }
}

/// How the dynamic linker left an address in an object's data. Some builds of glibc have the tables
/// among their variables, and most in the part that is made read-only after relocation.
fn protection(address: usize) -> Option<c_int> {
    extern "C" fn look(object: &LoadedObject, _: usize, address: usize) -> c_int {
        let page = |at: usize| at & !(sys::getpagesize() as usize - 1);
        // SAFETY: the dynamic linker gives so many headers.
        let all = unsafe { core::slice::from_raw_parts(object.segments, object.count.into()) };
        let mut found = 0;
        for segment in all {
            let start = object.base.wrapping_add(segment.address);
            let end = start.wrapping_add(segment.len);
            if segment.kind == sys::PT_GNU_RELRO && (page(start)..page(end)).contains(&address) {
                return sys::PROT_READ;
            }
            let is_data = segment.kind == sys::PT_LOAD && segment.flags == sys::PF_R | sys::PF_W;
            if is_data && (start..end).contains(&address) {
                found = sys::PROT_READ | sys::PROT_WRITE;
            }
        }
        found
    }
    Some(sys::dl_iterate_phdr(look, address)).filter(|found| *found != 0)
}

/// A lane takes all of a write or none. So whatever fails does so in libc, which flags the stream.
unsafe extern "C" fn write(stream: *mut Stream, base: *const u8, len: isize) -> isize {
    // SAFETY: libc calls this as it would its own, with a stream that this thread may use.
    unsafe {
        let (fd, real) = ((*stream).fd, real::_IO_file_write::get());
        if (*stream).more_flags & NOT_CANCELLABLE != 0 || append::passes(fd) {
            return real(stream, base, len);
        }
        let mut bypassed = true;
        let written = append::append(fd, &IoVec { base, len: len as usize }, 1, || {
            bypassed = false;
            real(stream, base, len)
        });
        if bypassed && (*stream).offset >= 0 {
            (*stream).offset += written as c_long;
        }
        written
    }
}

unsafe extern "C" fn seek(stream: *mut Stream, offset: c_long, whence: c_int) -> c_long {
    // SAFETY: as above.
    unsafe {
        append::before_seek((*stream).fd, whence);
        real::_IO_file_seek::get()(stream, offset, whence)
    }
}

#[test]
fn only_known_releases_are_familiar() {
    for version in ["2.28", "2.36", "2.41"] {
        assert!(is_familiar(version.as_bytes()), "{version}");
    }
    for version in ["2.27", "2.42", "2.41.9000", "2.280", "3.30", "2.3", ""] {
        assert!(!is_familiar(version.as_bytes()), "{version}");
    }
}
