//! The MPI library that the process has loaded, reached with no header and no link to it.
//!
//! Every argument of every call here is a handle, a pointer or an integer, and on Linux's 64-bit ABIs each of those
//! travels as one word. So one build serves both families, which differ only in their constants.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use super::{narrow, sys};
use crate::shim::sys::{
    LoadedObject, RTLD_NEXT, abort, dl_iterate_phdr, dlsym, symbol_in, unnoticed,
};

/// More than any call has. Those past a call's own are garbage that nobody reads.
pub type Words = [usize; 14];

pub const SUCCESS: c_int = 0;
pub const SEEK_SET: usize = 600;

pub struct Symbol {
    /// With its NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
    /// Of the form without large counts, if the library has no other.
    older: AtomicPtr<c_void>,
}

/// The name of the `number`th object that is loaded.
fn object(number: usize) -> Option<*const c_char> {
    extern "C" fn each(object: &LoadedObject, _: usize, search: usize) -> c_int {
        // SAFETY: it is the pair below.
        let (left, name) = unsafe { &mut *(search as *mut (usize, *const c_char)) };
        (*left, *name) = (left.wrapping_sub(1), object.name);
        (*left == usize::MAX).into()
    }
    let mut search = (number, core::ptr::null());
    (dl_iterate_phdr(each, &raw mut search as usize) != 0).then_some(search.1)
}

/// A definition other than this library's. Python loads MPI out of sight of the usual search.
fn search(first: *mut c_void, name: *const c_char) -> *mut c_void {
    let is_theirs = |found: &*mut c_void| !found.is_null() && !sys::is_ours(*found);
    // SAFETY: both names end in a NUL.
    let within = |object| Some(unsafe { symbol_in(object, name) }).filter(is_theirs);
    // SAFETY: as above.
    let usual = Some(unsafe { dlsym(first, name) }).filter(is_theirs);
    usual.or_else(|| (1..).map_while(object).find_map(within)).unwrap_or(null_mut())
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()), older: AtomicPtr::new(null_mut()) }
    }

    #[cold]
    fn find(&self) -> *mut c_void {
        self.address.store(unnoticed(|| search(RTLD_NEXT, self.name.as_ptr().cast())), Relaxed);
        self.address.load(Relaxed)
    }

    pub fn exists(&self) -> bool {
        !self.address.load(Relaxed).is_null() || !self.find().is_null()
    }

    /// # Safety
    /// The words must be what the function takes.
    #[inline(never)]
    pub unsafe fn call(&self, given: &[usize]) -> c_int {
        let mut words = Words::default();
        words.iter_mut().zip(given).for_each(|(word, given)| *word = *given);
        // SAFETY: the caller's promise.
        unsafe {
            if self.older.load(Relaxed).is_null() && self.exists() {
                return invoke(self.address.load(Relaxed), words);
            }
            self.call_older(words).unwrap_or_else(|| {
                let name = self.name.trim_end_matches('\0');
                sys::warn(format_args!("{name} is called, but no library has it"));
                abort()
            })
        }
    }

    /// None unless this is a form with large counts, and the library has the form without.
    #[cold]
    unsafe fn call_older(&self, words: Words) -> Option<c_int> {
        let name = self.name.strip_suffix("_c\0")?;
        if self.older.load(Relaxed).is_null() {
            let mut text = [0_u8; 64];
            text[..name.len()].copy_from_slice(name.as_bytes());
            self.older.store(unnoticed(|| search(RTLD_NEXT, text.as_ptr().cast())), Relaxed);
        }
        let older = Some(self.older.load(Relaxed)).filter(|address| !address.is_null())?;
        // SAFETY: it takes the same words, once the counts are narrowed.
        let call = |words| unsafe { invoke(older, words) };
        Some(narrow::call(name.split_once('_')?.1, words, call).unwrap_or_else(|code| code))
    }
}

unsafe fn invoke(function: *mut c_void, words: Words) -> c_int {
    type W = usize;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> c_int;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n] = words;
    // SAFETY: the caller's promise, and see above.
    unsafe {
        let function = core::mem::transmute::<*mut c_void, Function>(function);
        function(a, b, c, d, e, f, g, h, i, j, k, l, m, n)
    }
}

/// The library's own function of this name, past any other tool.
macro_rules! symbol {
    ($name:ident) => {{
        static SYMBOL: $crate::mpi::library::Symbol =
            $crate::mpi::library::Symbol::new(concat!("PMPI_", stringify!($name), "\0"));
        &SYMBOL
    }};
}

/// Calls it, and gives its error if it has one.
macro_rules! mpi {
    ($name:ident($($argument:expr),*)) => {{
        let (symbol, words) = ($crate::mpi::library::symbol!($name), [$($argument as usize),*]);
        // SAFETY: each use passes what the standard lists, with pointers to its own variables or the program's.
        $crate::mpi::library::checked(unsafe { symbol.call(&words) })
    }};
}

pub(super) use {mpi, symbol};

/// An error is one of MPI's codes.
pub type Result<T = ()> = core::result::Result<T, c_int>;

pub fn checked(code: c_int) -> Result {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

/// The constants in which Open MPI and MPICH differ.
#[derive(Clone, Copy)]
pub struct Family {
    pub byte: usize,
    pub int64: usize,
    pub sum: usize,
    pub max: usize,
    pub no_op: usize,
    pub info_null: usize,
    pub errors_return: usize,
    pub world: usize,
    pub status_ignore: usize,
    /// Which of a status's ints is its error.
    pub status_error: usize,
    pub combiner_named: c_int,
    pub error_io: c_int,
}

const MPICH: Family = Family {
    byte: 0x4c00_010d,
    int64: 0x4c00_083a,
    sum: 0x5800_0003,
    max: 0x5800_0001,
    no_op: 0x5800_000e,
    info_null: 0x1c00_0000,
    errors_return: 0x5400_0001,
    world: 0x4400_0000,
    status_ignore: 1,
    status_error: 4,
    combiner_named: 1,
    error_io: 32,
};

impl Family {
    fn open_mpi() -> Option<Self> {
        // The program may have its own copies of these objects, which are then the real ones.
        let object = |name: &CStr| {
            Some(search(null_mut(), name.as_ptr()) as usize).filter(|address| *address != 0)
        };
        Some(Self {
            byte: object(c"ompi_mpi_byte")?,
            int64: object(c"ompi_mpi_int64_t")?,
            sum: object(c"ompi_mpi_op_sum")?,
            max: object(c"ompi_mpi_op_max")?,
            no_op: object(c"ompi_mpi_op_no_op")?,
            info_null: object(c"ompi_mpi_info_null")?,
            errors_return: object(c"ompi_mpi_errors_return")?,
            world: object(c"ompi_mpi_comm_world")?,
            status_ignore: 0,
            status_error: 2,
            combiner_named: 0,
            error_io: 35,
        })
    }

    /// None for a library of neither family, or one that has the standard's new ABI instead of its own.
    pub fn loaded() -> Option<Self> {
        let (mut text, mut len, mut abi) = ([0_u8; 8192], 0, [-1; 2]);
        if !symbol!(Get_library_version).exists() {
            return None;
        }
        if symbol!(Abi_get_version).exists() {
            mpi!(Abi_get_version(&raw mut abi[0], &raw mut abi[1])).ok().filter(|()| abi[0] < 0)?;
        }
        mpi!(Get_library_version(text.as_mut_ptr(), &raw mut len)).ok()?;
        let has = |word: &[u8]| text.windows(word.len()).take(len).any(|window| window == word);
        if has(b"Open MPI") { unnoticed(Self::open_mpi) } else { has(b"MPICH").then_some(MPICH) }
    }

    /// Open MPI's are pointers.
    pub fn has_int_handles(&self) -> bool {
        self.byte == MPICH.byte
    }

    /// Makes a status say that `len` bytes were written.
    pub fn fill(&self, status: usize, len: u64) {
        if status != self.status_ignore {
            let _ = mpi!(Status_set_elements_x(status, self.byte, len));
            let _ = mpi!(Status_set_cancelled(status, 0));
        }
    }
}
