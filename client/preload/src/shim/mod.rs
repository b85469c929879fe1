//! The functions of libc that the library stands in for.
//!
//! Whatever is awkward goes to the real function. That is always right, since the daemon drains the
//! lanes before it serves a request.

mod append;
mod descriptors;
mod lanes;
mod stdio;
pub(crate) mod sys;

use core::ffi::{c_int, c_long, c_uint, c_void};

use self::stdio::Stream;
use self::sys::IoVec;

/// libc comes first in the search order if only another library was linked with this one.
fn next(name: &str) -> *mut c_void {
    let name = name.as_ptr().cast();
    // SAFETY: the names end in a NUL.
    unsafe {
        let found = sys::dlsym(sys::RTLD_NEXT, name);
        if found.is_null() { sys::symbol_in(c"libc.so.6".as_ptr(), name) } else { found }
    }
}

/// Declares the functions that come next in the search order, each in a module of its name.
macro_rules! real {
    ($($name:ident: $type:ty;)*) => {
        $(pub mod $name {
            use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

            use super::super::*;

            static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(core::ptr::null_mut());

            #[cold]
            pub fn find() -> *mut c_void {
                ADDRESS.store(next(concat!(stringify!($name), "\0")), Relaxed);
                ADDRESS.load(Relaxed)
            }

            /// Another library's constructor may call before ours has run.
            pub fn get() -> $type {
                let known = ADDRESS.load(Relaxed);
                let address = if known.is_null() { find() } else { known };
                // SAFETY: it is libc's function of that name, and so of that type.
                unsafe { core::mem::transmute::<*mut c_void, Option<$type>>(address) }
                    .unwrap_or_else(|| sys::abort())
            }
        })*

        /// `dlsym` must not be left for a signal handler to call.
        pub fn find_all() {
            $($name::find();)*
        }
    };
}

#[allow(non_snake_case)]
mod real {
    real! {
        write: unsafe extern "C" fn(c_int, *const u8, usize) -> isize;
        writev: unsafe extern "C" fn(c_int, *const IoVec, c_int) -> isize;
        close: unsafe extern "C" fn(c_int) -> c_int;
        close_range: unsafe extern "C" fn(c_uint, c_uint, c_int) -> c_int;
        closefrom: unsafe extern "C" fn(c_int);
        dup2: unsafe extern "C" fn(c_int, c_int) -> c_int;
        dup3: unsafe extern "C" fn(c_int, c_int, c_int) -> c_int;
        fclose: unsafe extern "C" fn(*mut c_void) -> c_int;
        fcntl: unsafe extern "C" fn(c_int, c_int, ...) -> c_int;
        lseek: unsafe extern "C" fn(c_int, c_long, c_int) -> c_long;
        syscall: unsafe extern "C" fn(c_long, ...) -> c_long;
        _IO_file_write: unsafe extern "C" fn(*mut Stream, *const u8, isize) -> isize;
        _IO_file_seek: unsafe extern "C" fn(*mut Stream, c_long, c_int) -> c_long;
    }
}

#[cfg_attr(preloaded, used, unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn start() {
        sys::unnoticed(|| {
            real::find_all();
            stdio::start();
            // An older libc lacks some of the names, which is not the program's error.
            sys::dlerror();
            descriptors::start();
            sys::pthread_atfork(None, None, Some(forked));
        });
    }
    extern "C" fn forked() {
        descriptors::claim();
        lanes::disown();
    }
    start
};

#[cfg(preloaded)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    sys::abort()
}

/// Defines functions under libc's names. Their callers keep libc's rules, which is what makes passing
/// the arguments on safe. On Linux's 64-bit ABIs, variadic integers arrive as fixed ones do.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[cfg_attr(preloaded, unsafe(no_mangle))]
        pub(crate) unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: see above.
            unsafe { $body }
        }
    )*};
}

export! {
    fn write(fd: c_int, base: *const u8, len: usize) -> isize {
        let real = move || real::write::get()(fd, base, len);
        if append::passes(fd) { real() } else { append::append(fd, &IoVec { base, len }, 1, real) }
    }

    fn writev(fd: c_int, buffers: *const IoVec, count: c_int) -> isize {
        let real = move || real::writev::get()(fd, buffers, count);
        if append::passes(fd) { real() } else { append::append(fd, buffers, count, real) }
    }

    // The daemon hears of every close, and revokes the slot. But by then another thread may have been
    // given the descriptor's number, so the library forgets it first.
    fn close(fd: c_int) -> c_int {
        descriptors::forget(fd);
        real::close::get()(fd)
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        descriptors::forget_each(|fd, _| (first..=last).contains(&(fd as c_uint)));
        real::close_range::get()(first, last, flags)
    }

    fn closefrom(first: c_int) {
        descriptors::forget_each(|fd, _| fd >= first);
        real::closefrom::get()(first)
    }

    fn dup2(from: c_int, to: c_int) -> c_int {
        descriptors::forget(to);
        real::dup2::get()(from, to)
    }

    fn dup3(from: c_int, to: c_int, flags: c_int) -> c_int {
        descriptors::forget(to);
        real::dup3::get()(from, to, flags)
    }

    fn fclose(stream: *mut c_void) -> c_int {
        if descriptors::any_attached() && !stream.is_null() {
            descriptors::forget(sys::unnoticed(|| sys::fileno(stream)));
        }
        real::fclose::get()(stream)
    }

    // libuv closes this way.
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        if number == sys::SYS_CLOSE {
            descriptors::forget(a as c_int);
        }
        real::syscall::get()(number, a, b, c, d, e, f)
    }

    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        if command == sys::F_SETFL && argument as c_int & sys::O_APPEND == 0 {
            append::stop_appending(fd);
        }
        real::fcntl::get()(fd, command, argument)
    }

    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
        fcntl(fd, command, argument)
    }

    fn lseek(fd: c_int, offset: c_long, whence: c_int) -> c_long {
        append::before_seek(fd, whence);
        real::lseek::get()(fd, offset, whence)
    }

    fn lseek64(fd: c_int, offset: c_long, whence: c_int) -> c_long {
        lseek(fd, offset, whence)
    }
}
