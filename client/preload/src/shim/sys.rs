//! The little of libc that the library uses. It is compiled without Cargo, and so without crates.

use core::ffi::{c_char, c_int, c_long, c_ulong, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[test]
        fn constants_are_those_of_libc() {
            $(assert_eq!($name as i64, libc::$name as i64, stringify!($name));)*
        }
    };
}

constants! {
    AF_UNIX: c_int = 1;
    AT_EMPTY_PATH: c_int = 0x1000;
    AT_STATX_DONT_SYNC: c_int = 0x4000;
    CLOCK_BOOTTIME: c_int = 7;
    F_GETFL: c_int = 3;
    F_SETFL: c_int = 4;
    MADV_DONTFORK: c_int = 10;
    MADV_WIPEONFORK: c_int = 18;
    MAP_ANONYMOUS: c_int = 0x20;
    MAP_FIXED: c_int = 0x10;
    MAP_PRIVATE: c_int = 2;
    MAP_SHARED: c_int = 1;
    MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
    MSG_DONTWAIT: c_int = 0x40;
    O_ACCMODE: c_int = 3;
    O_APPEND: c_int = 0o2000;
    O_DSYNC: c_int = 0o10_000;
    O_WRONLY: c_int = 1;
    PF_R: u32 = 4;
    PF_W: u32 = 2;
    PROT_READ: c_int = 1;
    PROT_WRITE: c_int = 2;
    PT_GNU_RELRO: u32 = 0x6474_e552;
    PT_LOAD: u32 = 1;
    RLIMIT_FSIZE: c_int = 1;
    RTLD_LAZY: c_int = 1;
    RTLD_NOLOAD: c_int = 4;
    SEEK_CUR: c_int = 1;
    SEEK_END: c_int = 2;
    SOCK_CLOEXEC: c_int = 0o2_000_000;
    SOCK_DGRAM: c_int = 2;
    STATX_TYPE: u32 = 1;
    S_IFMT: u16 = 0o170_000;
    S_IFREG: u16 = 0o100_000;
    UIO_MAXIOV: c_int = 1024;
}

pub const SYS_CLOSE: c_long = if cfg!(target_arch = "x86_64") {
    3
} else if cfg!(target_arch = "powerpc64") {
    6
} else {
    57
};
pub const RTLD_NEXT: *mut c_void = usize::MAX as _;

#[repr(C)]
pub struct IoVec {
    pub base: *const u8,
    pub len: usize,
}

#[repr(C)]
pub struct SocketAddress {
    pub family: u16,
    /// Zero, for the abstract namespace.
    pub first: u8,
    pub name: [u8; 27],
}

#[repr(C)]
pub struct MessageHeader {
    pub name: [usize; 2],
    pub buffers: *const IoVec,
    pub buffer_count: usize,
    pub control: *mut Rights,
    pub control_len: usize,
    pub flags: c_int,
}

/// A control message with room for two descriptors.
#[repr(C)]
pub struct Rights {
    pub len: usize,
    pub level_and_kind: [c_int; 2],
    pub descriptors: [c_int; 2],
}

#[derive(Default)]
#[repr(C)]
pub struct Statx {
    before_mode: [u32; 7],
    pub mode: u16,
    pub inode: u64,
    pub size: u64,
    before_device: [u64; 11],
    pub device_major: u32,
    pub device_minor: u32,
    rest: [u64; 14],
}

/// The start of `dl_phdr_info`.
#[repr(C)]
pub struct LoadedObject {
    pub base: usize,
    pub name: *const c_char,
    pub segments: *const Segment,
    pub count: u16,
}

/// An ELF program header.
#[repr(C)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    offset: usize,
    pub address: usize,
    before_len: [usize; 2],
    pub len: usize,
    alignment: usize,
}

#[cfg_attr(preloaded, link(name = "dl"), link(name = "pthread"), link(name = "c"))]
unsafe extern "C" {
    pub safe fn __errno_location() -> *mut c_int;
    pub safe fn abort() -> !;
    pub fn bind(socket: c_int, address: &SocketAddress, len: u32) -> c_int;
    pub safe fn clock_gettime(clock: c_int, time: &mut [c_long; 2]) -> c_int;
    pub safe fn dl_iterate_phdr(
        each: extern "C" fn(&LoadedObject, usize, usize) -> c_int,
        argument: usize,
    ) -> c_int;
    fn dlclose(handle: *mut c_void) -> c_int;
    pub safe fn dlerror() -> *mut c_char;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    pub fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    pub fn fileno(stream: *mut c_void) -> c_int;
    pub safe fn getpagesize() -> c_int;
    pub safe fn getpid() -> c_int;
    pub safe fn getrlimit(resource: c_int, limits: &mut [c_ulong; 2]) -> c_int;
    pub safe fn gnu_get_libc_version() -> *const c_char;
    pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    pub fn madvise(at: *mut u8, len: usize, advice: c_int) -> c_int;
    pub fn mmap(
        at: *mut u8,
        len: usize,
        how: c_int,
        kind: c_int,
        fd: c_int,
        from: c_long,
    ) -> *mut u8;
    pub fn mprotect(at: *mut u8, len: usize, how: c_int) -> c_int;
    pub fn munmap(at: *mut u8, len: usize) -> c_int;
    pub safe fn pthread_atfork(
        before: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
    ) -> c_int;
    pub safe fn pthread_self() -> usize;
    pub safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    pub fn pthread_testcancel();
    pub fn recvmsg(socket: c_int, message: &mut MessageHeader, flags: c_int) -> isize;
    pub safe fn sched_yield() -> c_int;
    pub safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    pub fn statx(fd: c_int, path: *const c_char, how: c_int, mask: u32, out: &mut Statx) -> c_int;
}

/// A definition in an object that is loaded already, or in one that it needs.
///
/// # Safety
/// Both names must end in a NUL.
pub unsafe fn symbol_in(object: *const c_char, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise. A handle that is closed again was open before.
    unsafe {
        let handle = dlopen(object, RTLD_LAZY | RTLD_NOLOAD);
        if handle.is_null() { handle } else { (dlsym(handle, name), dlclose(handle)).0 }
    }
}

pub fn now() -> i64 {
    let mut time = [0; 2];
    clock_gettime(CLOCK_BOOTTIME, &mut time);
    time[0] * 1_000_000_000 + time[1]
}

/// Runs the library's own system calls, so that they neither change `errno` nor cancel the thread.
pub fn unnoticed<T>(calls: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let (errno, mut state) = (__errno_location(), 0);
    // SAFETY: it is this thread's `errno`.
    let before = unsafe { *errno };
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let outcome = calls();
    pthread_setcancelstate(state, &mut 0);
    // SAFETY: as above.
    unsafe { *errno = before };
    outcome
}

#[test]
fn structures_are_those_of_libc() {
    use core::mem::offset_of;
    assert_eq!(SYS_CLOSE, libc::SYS_close);
    assert_eq!(size_of::<Statx>(), size_of::<libc::statx>());
    assert_eq!(offset_of!(Statx, mode), offset_of!(libc::statx, stx_mode));
    assert_eq!(offset_of!(Statx, inode), offset_of!(libc::statx, stx_ino));
    assert_eq!(offset_of!(Statx, size), offset_of!(libc::statx, stx_size));
    assert_eq!(offset_of!(Statx, device_major), offset_of!(libc::statx, stx_dev_major));
    assert_eq!(offset_of!(LoadedObject, count), offset_of!(libc::dl_phdr_info, dlpi_phnum));
    assert_eq!(size_of::<Segment>(), size_of::<libc::Elf64_Phdr>());
    assert_eq!(offset_of!(Segment, address), offset_of!(libc::Elf64_Phdr, p_vaddr));
    assert_eq!(offset_of!(Segment, len), offset_of!(libc::Elf64_Phdr, p_memsz));
    assert_eq!(size_of::<MessageHeader>(), size_of::<libc::msghdr>());
    assert_eq!(offset_of!(MessageHeader, control), offset_of!(libc::msghdr, msg_control));
    assert_eq!(offset_of!(Rights, descriptors), size_of::<libc::cmsghdr>());
}
