//! What the MPI side uses of libc, beyond what the bypass does.

use core::cell::UnsafeCell;
use core::ffi::{c_char, c_int, c_uint, c_void};
use core::fmt::{self, Write};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

pub const O_CLOEXEC: c_int = 0o2_000_000;
pub const AT_STATX_FORCE_SYNC: c_int = 0x2000;
pub const AT_FDCWD: c_int = -100;
pub const STATX_INO: u32 = 0x100;
pub const STATX_SIZE: u32 = 0x200;
pub const EINTR: c_int = 4;
pub const EIO: c_int = 5;

unsafe extern "C" {
    fn dladdr(address: *const c_void, info: &mut [usize; 4]) -> c_int;
    pub safe fn fdatasync(fd: c_int) -> c_int;
    fn free(memory: *mut u8);
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub fn getxattr(path: *const c_char, name: *const c_char, value: *mut u8, len: usize) -> isize;
    safe fn calloc(count: usize, len: usize) -> *mut u8;
    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    safe fn pthread_getspecific(key: c_uint) -> usize;
    fn pthread_key_create(key: *mut c_uint, destructor: usize) -> c_int;
    fn pthread_mutex_lock(mutex: *mut [u64; 8]) -> c_int;
    fn pthread_mutex_unlock(mutex: *mut [u64; 8]) -> c_int;
    fn pthread_once(once: *mut u32, start: extern "C" fn()) -> c_int;
    safe fn pthread_setspecific(key: c_uint, value: usize) -> c_int;
    safe fn strerror(errno: c_int) -> *const c_char;
}

pub fn errno() -> c_int {
    // SAFETY: it is this thread's.
    unsafe { *crate::shim::sys::__errno_location() }
}

pub fn describe(errno: c_int) -> &'static str {
    // SAFETY: libc's messages end in a NUL, and last.
    unsafe { core::ffi::CStr::from_ptr(strerror(errno)) }.to_str().unwrap_or_default()
}

/// Whether an address is in this library.
pub fn is_ours(address: *const c_void) -> bool {
    let base = |address| {
        let mut info = [0; 4];
        // SAFETY: that is the size of `Dl_info`, whose second field is the object's base.
        unsafe { dladdr(address, &mut info) };
        info[1]
    };
    base(address) == base(is_ours as *const c_void)
}

/// Writes into a buffer, and drops what does not fit.
pub struct Text<'a>(pub &'a mut [u8], pub usize);

impl Write for Text<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let place = self.0.get_mut(self.1..self.1 + text.len()).ok_or(fmt::Error)?;
        place.copy_from_slice(text.as_bytes());
        self.1 += text.len();
        Ok(())
    }
}

/// One line on standard error.
pub fn warn(message: fmt::Arguments<'_>) {
    let mut text = Text(&mut [0; 1024], 0);
    let _ = writeln!(text, "plait: {message}");
    // SAFETY: so many bytes are there.
    unsafe { crate::shim::write(2, text.0.as_ptr(), text.1) };
}

/// Zeroed bytes on the heap.
pub struct Buffer(*mut u8, usize);

impl Buffer {
    pub fn new(len: usize) -> Option<Self> {
        Some(Self(calloc(len.max(1), 1), len)).filter(|buffer| !buffer.0.is_null())
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are this value's own.
        unsafe { core::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it came from `calloc`.
        unsafe { free(self.0) };
    }
}

pub struct Mutex<T>(UnsafeCell<[u64; 8]>, UnsafeCell<T>);

// SAFETY: only the holder reaches the value, which is no thread's own.
unsafe impl<T> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new([0; 8]), UnsafeCell::new(value))
    }

    pub fn with<R>(&self, job: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: zeros are an unlocked mutex, and the lock is held while the value is lent.
        unsafe {
            pthread_mutex_lock(self.0.get());
            let outcome = job(&mut *self.1.get());
            pthread_mutex_unlock(self.0.get());
            outcome
        }
    }
}

/// Gives None if this thread is in such a job already, as when a library or another tool calls back.
pub fn outermost<T>(job: impl FnOnce() -> T) -> Option<T> {
    static ONCE: AtomicU32 = AtomicU32::new(0);
    static KEY: AtomicU32 = AtomicU32::new(0);
    extern "C" fn start() {
        // SAFETY: the key is a number of that size.
        unsafe { pthread_key_create(KEY.as_ptr(), 0) };
    }
    // SAFETY: zero is `PTHREAD_ONCE_INIT`.
    unsafe { pthread_once(ONCE.as_ptr(), start) };
    let key = KEY.load(Relaxed);
    (pthread_getspecific(key) == 0).then(|| {
        pthread_setspecific(key, 1);
        (job(), pthread_setspecific(key, 0)).0
    })
}

#[test]
fn constants_are_those_of_libc() {
    assert_eq!((AT_STATX_FORCE_SYNC, STATX_SIZE), (libc::AT_STATX_FORCE_SYNC, libc::STATX_SIZE));
    assert_eq!((AT_FDCWD, STATX_INO), (libc::AT_FDCWD, libc::STATX_INO));
    assert_eq!([EINTR, EIO, O_CLOEXEC], [libc::EINTR, libc::EIO, libc::O_CLOEXEC]);
    assert!(size_of::<libc::pthread_mutex_t>() <= 64 && size_of::<libc::Dl_info>() == 32);
}
