//! What each call on a file does. `next` is the definition that the program would have reached without us.

use core::ffi::{CStr, c_int};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::board::Board;
use super::file::{Data, File, Keeper, View};
use super::library::{Family, Result, SUCCESS, Symbol, Words, checked, mpi, symbol};
use super::mount::Appender;
use super::{rounds, sys, table, writers};

const READ_ONLY: usize = 2;
const READ_WRITE: usize = 8;
const DELETE_ON_CLOSE: usize = 16;
const APPEND: usize = 128;
/// The pointer of such a file cannot be given back, since seeking in it is an error.
const SEQUENTIAL: usize = 256;

/// A call as the program made it.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub next: &'static Symbol,
    pub words: &'a Words,
}

impl Call<'_> {
    pub fn pass(self) -> Result {
        // SAFETY: the words are the program's own.
        checked(unsafe { self.next.call(self.words) })
    }

    /// `job` gives None for a call that is the library's, which is then made without the file's lock.
    #[inline]
    fn serve(self, job: impl FnOnce(&mut File) -> Option<Result>) -> Result {
        table::with(self.words[0], job).flatten().unwrap_or_else(|| self.pass())
    }

    /// Of a call whose file is followed by a buffer, a count and a datatype. The `large` forms have a longer count.
    fn data(self, large: bool) -> Data {
        let [_, buffer, count, datatype, ..] = *self.words;
        Data { buffer, count: if large { count as i64 } else { (count as c_int).into() }, datatype }
    }

    /// Makes the call's form with an explicit offset instead, at the pointer.
    fn explicitly(self, at: &Symbol, file: &mut File, data: Data) -> Result {
        let [handle, buffer, count, datatype, last, ..] = *self.words;
        let offset = file.claim(data)? as usize;
        // SAFETY: that form has the offset after the file, and is otherwise the same.
        checked(unsafe { at.call(&[handle, offset, buffer, count, datatype, last]) })
    }
}

/// A call through which another task may learn that this one has appended.
pub fn fenced(call: Call<'_>) -> Result {
    table::fence();
    call.pass()
}

pub fn open(call: Call<'_>) -> Result {
    let [comm, path, mode, _, handle, ..] = *call.words;
    // SAFETY: the name ends in a NUL, as does any value.
    let is_off = unsafe {
        let value = sys::getenv(c"PLAIT_MPI".as_ptr());
        !value.is_null()
            && matches!(CStr::from_ptr(value).to_bytes(), b"off" | b"0" | b"no" | b"false")
    };
    let opened = sys::outermost(|| {
        fenced(call)?;
        if !is_off && mode & READ_ONLY == 0 {
            // SAFETY: the library has just read the one and written the other.
            unsafe { adopt(comm, path as _, mode, *(handle as *const usize)) };
        }
        Ok(())
    });
    opened.unwrap_or_else(|| call.pass())
}

fn explain(reason: &str) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Relaxed) {
        sys::warn(format_args!("the MPI library keeps the shared pointer, since {reason}"));
    }
}

/// Collective. Serves the file if every task can.
unsafe fn adopt(
    comm: usize,
    path: *const core::ffi::c_char,
    mode: usize,
    handle: usize,
) -> Option<()> {
    // SAFETY: the path ends in a NUL.
    let on_mount = unsafe { Appender::is_on_mount(path) };
    if on_mount {
        // SAFETY: as above.
        unsafe { writers::enter(handle, path, |other| _ = table::within(other, File::stop)) };
    }
    // A program that has only MPI's sessions has no world.
    let mut has_world: c_int = 0;
    mpi!(Initialized(&raw mut has_world)).ok()?;
    if has_world == 0 || mode & (DELETE_ON_CLOSE | SEQUENTIAL) != 0 {
        return None;
    }
    let Some(family) = Family::loaded() else {
        return on_mount.then(|| explain("it has the interface of neither Open MPI nor MPICH"));
    };
    // Tasks outside the communicator could move the end of the file through a handle of their own.
    let [size, world] = [comm, family.world].map(|comm| {
        let mut size: c_int = 0;
        mpi!(Comm_size(comm, &raw mut size)).map(|()| size)
    });
    let suits = on_mount && (size == world || size == Ok(1) && mode & APPEND != 0);
    let (slot, mut task) = (suits.then(table::claim).flatten(), 0);
    let _ = mpi!(Comm_rank(family.world, &raw mut task));
    // SAFETY: as above.
    let appender = slot.and_then(|slot| unsafe { Appender::open(path, task, &slot.order) });
    let (unable, mut any_unable) = (i64::from(appender.is_none()), 1_i64);
    let _ =
        mpi!(Allreduce(&raw const unable, &raw mut any_unable, 1, family.int64, family.max, comm));
    let board = (any_unable == 0).then(|| Board::new(family, comm)).flatten();
    if suits && board.is_none() && task == 0 {
        explain(match any_unable {
            0 => "it cannot make a window for one-sided calls",
            _ => {
                "some task's file is on no mount, has a lazy size, cannot be read, or is one too many"
            }
        });
    }
    let manner = (mode & READ_WRITE != 0, mode & APPEND != 0);
    slot?.fill(board.zip(appender).map(|parts| File::new(handle, family, parts, manner)));
    Some(())
}

pub fn close(call: Call<'_>) -> Result {
    // SAFETY: the program passes the address of its handle.
    let handle = unsafe { (call.words[0] as *const usize).as_ref() }.copied().unwrap_or(0);
    writers::leave(handle);
    let closed = table::take(handle, |mut file| {
        let synced = file.sync();
        let File { board, appender, .. } = file;
        board.close();
        drop(appender);
        synced.and(fenced(call))
    });
    closed.unwrap_or_else(|| fenced(call))
}

pub fn sync(call: Call<'_>) -> Result {
    let synced = table::with(call.words[0], |file| file.sync().and(fenced(call)));
    synced.unwrap_or_else(|| fenced(call))
}

/// A collective call that may move the pointer or the end of the file, or change what they mean.
fn rearranging(call: Call<'_>, then: impl FnOnce(&mut File, Result) -> Result) -> Result {
    table::fence();
    call.serve(|file| {
        let outcome = file.hand_over().and(call.pass());
        Some(outcome.and(then(file, outcome)))
    })
}

pub fn rearrange(call: Call<'_>) -> Result {
    rearranging(call, |file, _| file.take_back())
}

pub fn set_view(call: Call<'_>) -> Result {
    let [_, start, elementary, filetype, representation, ..] = *call.words;
    rearranging(call, |file, outcome| {
        // SAFETY: the library has accepted it as a string.
        let is_native = || unsafe { CStr::from_ptr(representation as _) } == c"native";
        let suits = outcome.is_ok() && is_native();
        file.set_view(suits.then(|| View::of(start as i64, elementary, filetype)).flatten())
    })
}

/// A write at an explicit offset, or at the task's own pointer.
pub fn write_elsewhere(call: Call<'_>) -> Result {
    table::fence();
    call.serve(|file| file.stop().err().map(Err))
}

pub fn get_position_shared(call: Call<'_>) -> Result {
    // SAFETY: the program passes the address of an offset.
    let offset = unsafe { (call.words[1] as *mut u64).as_mut() };
    call.serve(|file| {
        let offset = offset.filter(|_| file.keeper != Keeper::Library)?;
        Some(file.position().map(|position| *offset = position))
    })
}

/// `done` tells the program how many bytes were appended.
#[inline]
fn append(
    call: Call<'_>,
    large: bool,
    at: &Symbol,
    done: fn(&File, usize, u64) -> Result,
) -> Result {
    call.serve(|file| {
        let data = call.data(large);
        let appended = match file.keeper {
            Keeper::Library => return None,
            Keeper::End => file.append(data),
            Keeper::Board => Ok(None),
        };
        Some(appended.and_then(|len| match len {
            Some(len) => done(file, call.words[4], len),
            None => call.explicitly(at, file, data),
        }))
    })
}

fn fill_status(file: &File, status: usize, len: u64) -> Result {
    file.family.fill(status, len);
    Ok(())
}

pub fn write_shared<const LARGE: bool>(call: Call<'_>) -> Result {
    let at = if LARGE { symbol!(File_write_at_c) } else { symbol!(File_write_at) };
    append(call, LARGE, at, fill_status)
}

/// The append is over when this returns, and so is its request.
pub fn iwrite_shared<const LARGE: bool>(call: Call<'_>) -> Result {
    static FAMILY: sys::Mutex<Option<Family>> = sys::Mutex::new(None);
    extern "C" fn query(len: u64, status: *mut c_int) -> c_int {
        if let Some(family) = FAMILY.with(|it| *it).filter(|it| status as usize != it.status_ignore)
        {
            family.fill(status as usize, len);
            // SAFETY: it is a status.
            unsafe { status.add(family.status_error).write(SUCCESS) };
        }
        SUCCESS
    }
    extern "C" fn nothing() -> c_int {
        SUCCESS
    }
    let at = if LARGE { symbol!(File_iwrite_at_c) } else { symbol!(File_iwrite_at) };
    append(call, LARGE, at, |file, place, len| {
        FAMILY.with(|it| *it = Some(file.family));
        let (query, nothing) = (query as *const (), nothing as *const ());
        mpi!(Grequest_start(query, nothing, nothing, len, place))?;
        // SAFETY: the library has just put a request there.
        let request = unsafe {
            if file.family.has_int_handles() {
                *(place as *const u32) as usize
            } else {
                *(place as *const usize)
            }
        };
        mpi!(Grequest_complete(request))
    })
}

fn read(call: Call<'_>, large: bool, at: &Symbol) -> Result {
    let serves = |file: &File| file.keeper != Keeper::Library && file.reads;
    call.serve(|file| serves(file).then(|| call.explicitly(at, file, call.data(large))))
}

pub fn read_shared<const LARGE: bool>(call: Call<'_>) -> Result {
    read(call, LARGE, if LARGE { symbol!(File_read_at_c) } else { symbol!(File_read_at) })
}

pub fn iread_shared<const LARGE: bool>(call: Call<'_>) -> Result {
    read(call, LARGE, if LARGE { symbol!(File_iread_at_c) } else { symbol!(File_iread_at) })
}

pub fn read_ordered(call: Call<'_>) -> Result {
    table::fence();
    call.serve(|file| file.hand_over().err().map(Err))
}

fn round(call: Call<'_>, large: bool, done: impl FnOnce(&mut File, u64)) -> Result {
    table::fence();
    call.serve(|file| {
        rounds::write(file, call.data(large)).transpose().map(|it| it.map(|len| done(file, len)))
    })
}

pub fn write_ordered<const LARGE: bool>(call: Call<'_>) -> Result {
    round(call, LARGE, |file, len| file.family.fill(call.words[4], len))
}

pub fn write_ordered_begin<const LARGE: bool>(call: Call<'_>) -> Result {
    round(call, LARGE, |file, len| file.begun = Some(len))
}

pub fn write_ordered_end(call: Call<'_>) -> Result {
    call.serve(|file| file.begun.take().map(|len| fill_status(file, call.words[2], len)))
}
