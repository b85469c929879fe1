//! One open MPI file, and who has its shared pointer.

use core::ffi::c_int;

use super::board::Board;
use super::library::{Family, Result, SEEK_SET, mpi};
use super::mount::{self, Appender};
use super::sys::{self, Buffer};
use super::writers;

/// Of one record. A longer write is the library's.
const MAX_RECORD: u64 = 256 << 20;
/// Views that are looked at with no append between. HDF5 sets one for each write, and never appends.
const MAX_IDLE_VIEWS: u32 = 4;

/// Where the shared pointer is. Only a collective call can give it to the library, or take it from there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    Library,
    /// It is the end of the file, unless another task has stopped the appends and this one has yet to notice.
    End,
    /// Since such a stop. The library reads and writes at the offsets that it gives.
    Board,
}

/// A program's buffer, count and datatype.
#[derive(Clone, Copy)]
pub struct Data {
    pub buffer: usize,
    pub count: i64,
    pub datatype: usize,
}

/// A view that is one run of bytes.
#[derive(Clone, Copy)]
pub struct View {
    pub start: u64,
    /// The size of its elementary type.
    pub unit: u64,
}

pub struct File {
    pub handle: usize,
    pub family: Family,
    pub reads: bool,
    pub board: Board,
    pub appender: Appender,
    pub keeper: Keeper,
    pub view: Option<View>,
    /// Where the tasks' own appends began, plus the bytes of all rounds since.
    pub start: u64,
    /// Where the library has its pointer, if that is known.
    library_at: Option<u64>,
    idle_views: u32,
    /// The first task has appended a round that this one's next append must follow.
    pub behind: bool,
    /// The bytes of a round that has begun and not ended.
    pub begun: Option<u64>,
    /// The last predefined datatype without gaps that was used, and its size.
    plain: Option<(usize, u64)>,
}

impl File {
    /// Collective. `at_end` is for `MPI_MODE_APPEND`.
    pub fn new(
        handle: usize,
        family: Family,
        (board, appender): (Board, Appender),
        (reads, at_end): (bool, bool),
    ) -> Self {
        let (keeper, view) = (Keeper::Library, Some(View { start: 0, unit: 1 }));
        let (start, library_at, idle_views, behind, begun, plain) = Default::default();
        let mut file = Self {
            handle,
            family,
            reads,
            board,
            appender,
            keeper,
            view,
            start,
            library_at,
            idle_views,
            behind,
            begun,
            plain,
        };
        let _ =
            file.take_if_at_end(|file| if at_end { file.appender.size().ok() } else { Some(0) });
        file.library_at = file.library_at.filter(|_| !at_end);
        file
    }

    /// Reports a failure of the mount as the library would one of its own.
    #[cold]
    pub fn failed(&self, error: c_int) -> c_int {
        sys::warn(format_args!(
            "MPI-IO in task {}: {}",
            self.appender.task,
            mount::describe(error)
        ));
        self.raise(self.family.error_io)
    }

    pub fn raise(&self, code: c_int) -> c_int {
        let _ = mpi!(File_call_errhandler(self.handle, code));
        code
    }

    /// For calls that the program has not made, and whose errors its handler must not see.
    fn quietly<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut handler = 0_usize;
        mpi!(File_get_errhandler(self.handle, &raw mut handler))?;
        let outcome = mpi!(File_set_errhandler(self.handle, self.family.errors_return))
            .and_then(|()| calls());
        let _ = mpi!(File_set_errhandler(self.handle, handler))
            .and(mpi!(Errhandler_free(&raw mut handler)));
        outcome
    }

    /// The bytes of the data, and whether they lie in a row. None if the library would refuse them.
    #[inline]
    pub fn measure(&mut self, Data { buffer, count, datatype }: Data) -> Option<(u64, bool)> {
        let count = u64::try_from(count).ok()?;
        // MPICH's handles are ints, beside which a word may have garbage.
        let datatype =
            if self.family.has_int_handles() { datatype as u32 as usize } else { datatype };
        if let Some((_, size)) = self.plain.filter(|(known, _)| *known == datatype && buffer != 0) {
            return Some((size.checked_mul(count)?, true));
        }
        // Any other question about a bad datatype would end the program.
        let ignore = self.family.status_ignore;
        self.quietly(|| mpi!(File_write_at(self.handle, 0, buffer, 0, datatype, ignore))).ok()?;
        let (size, [_, extent]) = sizes(datatype).ok()?;
        let mut counts: [c_int; 4] = [0; 4];
        let [a, b, c, combiner] = counts.each_mut().map(core::ptr::from_mut);
        let named =
            self.is_small(datatype) && mpi!(Type_get_envelope(datatype, a, b, c, combiner)).is_ok();
        let plain = named && counts[3] == self.family.combiner_named && size as i64 == extent;
        if plain {
            self.plain = Some((datatype, size));
        }
        (buffer != 0 || !plain || count == 0).then_some((size.checked_mul(count)?, plain))
    }

    /// MPICH takes it for an error to ask for the envelope of a type that was made with large counts.
    fn is_small(&self, datatype: usize) -> bool {
        const MPICH_PREDEFINED: u32 = 0x4c;
        !self.family.has_int_handles() || datatype as u32 >> 24 == MPICH_PREDEFINED
    }

    /// Lends the data as bytes. None if they cannot be one append.
    #[inline]
    pub fn with_bytes<T>(
        &mut self,
        data: Data,
        job: impl FnOnce(&mut Self, &[u8]) -> T,
    ) -> Option<T> {
        let unit = self.view?.unit;
        let (len, plain) = self
            .measure(data)
            .filter(|(len, _)| *len <= MAX_RECORD && (unit == 1 || len % unit == 0))?;
        if len == 0 {
            return Some(job(self, &[]));
        } else if plain {
            // SAFETY: the program has promised MPI that many bytes there.
            return Some(job(self, unsafe {
                core::slice::from_raw_parts(data.buffer as _, len as usize)
            }));
        }
        let (mut packed, mut position) = (Buffer::new(len as usize)?, 0 as c_int);
        let (Data { buffer, count, datatype }, bytes) = (data, packed.bytes());
        mpi!(Pack(
            buffer,
            count,
            datatype,
            bytes.as_mut_ptr(),
            len,
            &raw mut position,
            self.board.comm
        ))
        .ok()?;
        (position as u64 == len).then(|| job(self, bytes))
    }

    /// Runs a job that gives the bytes which it has appended, if the pointer is still the file's end.
    #[inline]
    fn at_end(&mut self, job: impl FnOnce(&mut Appender) -> mount::Result<u64>) -> Result<bool> {
        let (appender, mut failure) = (&mut self.appender, None);
        let counted = || job(appender).map_err(|error| failure = Some(error)).unwrap_or(0);
        let done = self.keeper == Keeper::End
            && self.board.unless_stopped(counted).map_err(|code| self.raise(code))?;
        failure.map_or(Ok(done), |error| Err(self.failed(error)))
    }

    /// Gives the bytes, unless they could not be appended and the caller must [`File::stop`].
    #[inline]
    pub fn append(&mut self, data: Data) -> Result<Option<u64>> {
        let appended = self.with_bytes(data, |file, bytes| {
            if core::mem::take(&mut file.behind) {
                file.appender.order.wait();
            }
            let len = bytes.len() as u64;
            let done =
                file.at_end(|it| if len == 0 { Ok(0) } else { it.append(bytes).map(|()| len) })?;
            Ok(done.then_some(len))
        });
        appended.unwrap_or(Ok(None))
    }

    /// This task is about to do what is not an append.
    pub fn stop(&mut self) -> Result {
        if self.keeper == Keeper::End {
            self.board.stop(self.start).map_err(|code| self.raise(code))?;
            self.keeper = Keeper::Board;
            self.appender.rest();
        }
        Ok(())
    }

    fn in_view(&self, offset: u64) -> u64 {
        self.view.map_or(0, |view| offset.saturating_sub(view.start) / view.unit)
    }

    /// Stops the appends, moves the pointer over the data, and gives where it was in the view.
    pub fn claim(&mut self, data: Data) -> Result<u64> {
        self.stop()?;
        let len = self.measure(data).map_or(0, |(len, _)| len);
        let offset = self.board.advance(len).map_err(|code| self.raise(code))?;
        Ok(self.in_view(offset))
    }

    pub fn position(&mut self) -> Result<u64> {
        let (mut size, least) = (0, self.start + self.board.appended() as u64);
        let measure = |appender: &mut Appender| {
            size = appender.size()?;
            if size < least { Err(mount::SHORT) } else { Ok(0) }
        };
        if !self.at_end(measure)? {
            self.stop()?;
            size = self.board.advance(0).map_err(|code| self.raise(code))?;
        }
        Ok(self.in_view(size))
    }

    /// Collective. Gives the pointer to the library.
    pub fn hand_over(&mut self) -> Result {
        if self.keeper == Keeper::Library {
            return Ok(());
        }
        self.appender.rest();
        let own = [self.board.appended(), (self.keeper == Keeper::Board).into()];
        let find = |[appended, stopped]: [i64; 2]| match stopped {
            0 => Ok(self.start + appended as u64),
            _ => self.board.advance(0),
        };
        let pointer = self.board.reduce(self.family.sum, own).and_then(find);
        let pointer = pointer.map_err(|code| self.raise(code))?;
        self.keeper = Keeper::Library;
        if self.library_at == Some(pointer) {
            return Ok(());
        }
        self.idle_views = 0;
        mpi!(File_seek_shared(self.handle, self.in_view(pointer), SEEK_SET))
    }

    /// Collective. The program has set a view, or failed to.
    pub fn set_view(&mut self, view: Option<View>) -> Result {
        (self.view, self.idle_views) = (view, self.idle_views.saturating_add(1));
        if self.idle_views > MAX_IDLE_VIEWS { Ok(()) } else { self.take_back() }
    }

    /// Collective. Takes the pointer from the library, if that has it at the end of the file.
    pub fn take_back(&mut self) -> Result {
        self.take_if_at_end(|file| {
            let (view, mut position) = (file.view?, 0_i64);
            file.quietly(|| mpi!(File_get_position_shared(file.handle, &raw mut position))).ok()?;
            Some(view.start + position as u64 * view.unit)
        })
    }

    fn take_if_at_end(&mut self, pointer: impl FnOnce(&Self) -> Option<u64>) -> Result {
        let (max, mut atomic) = (self.family.max, 0 as c_int);
        mpi!(File_get_atomicity(self.handle, &raw mut atomic))?;
        let View { start, unit } = self.view.unwrap_or(View { start: 0, unit: 0 });
        let (start, unit) = (start as i64, unit as i64);
        let unfit = atomic != 0 || unit == 0 || !writers::is_alone(self.handle);
        let own = [unfit.into(), start, -start, unit, -unit];
        if self.board.reduce(max, own)? != [0, start, -start, unit, -unit] {
            return Ok(());
        }
        let ready = self.board.reset().is_ok();
        let size = self.appender.size().ok().filter(|_| ready).map_or(i64::MAX, |size| size as i64);
        let pointer = (self.board.rank == 0).then(|| pointer(self)).flatten();
        let [size, pointer] = self.board.reduce(max, [size, pointer.map_or(-1, |it| it as i64)])?;
        if size == pointer {
            (self.keeper, self.start, self.library_at) =
                (Keeper::End, size as u64, Some(size as u64));
        }
        Ok(())
    }

    /// Collective. Makes every task's appends durable.
    pub fn sync(&mut self) -> Result {
        let own = self.appender.sync();
        let all = self.board.reduce(self.family.max, [own.is_err().into()]);
        match (own, all) {
            (Err(error), _) => Err(self.failed(error)),
            (_, Ok([0])) => Ok(()),
            (_, all) => Err(self.raise(all.err().unwrap_or(self.family.error_io))),
        }
    }
}

/// A datatype's size, and its lower bound and extent.
fn sizes(datatype: usize) -> Result<(u64, [i64; 2])> {
    let (mut size, mut bounds) = (0_i64, [0; 2]);
    mpi!(Type_size_x(datatype, &raw mut size))?;
    mpi!(Type_get_extent_x(datatype, &raw mut bounds[0], &raw mut bounds[1]))?;
    Ok((size as u64, bounds))
}

impl View {
    /// None if the types leave gaps. They must have been accepted by the library.
    pub fn of(start: i64, elementary: usize, filetype: usize) -> Option<Self> {
        let ((unit, _), (size, bounds), mut taken) =
            (sizes(elementary).ok()?, sizes(filetype).ok()?, [0; 2]);
        mpi!(Type_get_true_extent_x(filetype, &raw mut taken[0], &raw mut taken[1])).ok()?;
        let is_one_run = unit > 0 && size > 0 && bounds == [0, size as i64] && taken == bounds;
        is_one_run.then_some(Self { start: start.try_into().ok()?, unit })
    }
}
