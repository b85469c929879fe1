//! One task's descriptors of a file on a mount, and the order of its appends among other tasks'.

use core::ffi::{c_char, c_int};
use core::fmt::{Arguments, Write};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use plaitfs_lanes::calls::{self, BYTES_LEN, JSON_LEN};

use super::sys::{self, Text};
use crate::shim::{self, sys as libc};

/// An error is an `errno`, or one of the two below.
pub type Result<T = ()> = core::result::Result<T, c_int>;
const LATE: c_int = -1;
pub const SHORT: c_int = -2;

pub fn describe(error: c_int) -> &'static str {
    match error {
        LATE => {
            "this node was out of reach, so its writes may be out of order; see `plait log --late`"
        }
        SHORT => "the file is shorter than the tasks have made it; is a node out of reach?",
        errno => sys::describe(errno),
    }
}

fn checked(outcome: c_int) -> Result<c_int> {
    if outcome < 0 { Err(sys::errno()) } else { Ok(outcome) }
}

fn size(fd: c_int) -> Result<u64> {
    let (mut stat, how) = (libc::Statx::default(), libc::AT_EMPTY_PATH | sys::AT_STATX_FORCE_SYNC);
    // SAFETY: the path ends in a NUL.
    checked(unsafe { libc::statx(fd, c"".as_ptr(), how, sys::STATX_SIZE, &mut stat) })?;
    Ok(stat.size)
}

/// Makes one of the calls of `plaitfs-client`, and says whether the count in its answer is above zero.
fn ask(fd: c_int, buffer: &mut [u8; JSON_LEN + BYTES_LEN]) -> Result<bool> {
    // SAFETY: the request's number says how long the buffer is.
    checked(unsafe { libc::ioctl(fd, calls::IOCTL.into(), buffer.as_mut_ptr()) })?;
    if let Some(errno) = buffer.strip_prefix(br#"{"Failed":{"errno":"#) {
        let digits = errno.iter().take_while(|byte| byte.is_ascii_digit());
        return Err(digits.fold(0, |errno, digit| errno * 10 + c_int::from(digit - b'0')));
    }
    Ok(!buffer.starts_with(br#"{"Done":{"start":0,"end":0,"count":0"#))
}

fn say(fd: c_int, call: Arguments<'_>) -> Result<bool> {
    let mut buffer = [b' '; _];
    let _ = Text(&mut buffer, 0).write_fmt(call);
    ask(fd, &mut buffer)
}

/// What any thread may use, without the file's lock.
pub struct Order {
    /// Open for reading, which does not make the file active.
    anchor: AtomicI32,
    /// Counts of appends: all, and those that every later one is sure to follow.
    made: AtomicU64,
    placed: AtomicU64,
    /// Another task may count on coming after one of them.
    relied_on: AtomicBool,
    /// For the next sync to report.
    failure: AtomicI32,
}

impl Order {
    pub const fn new() -> Self {
        let (made, placed) = (AtomicU64::new(0), AtomicU64::new(0));
        let (anchor, failure) = (AtomicI32::new(0), AtomicI32::new(0));
        Self { anchor, made, placed, relied_on: AtomicBool::new(false), failure }
    }

    /// Whatever any task appends after this comes after all that this one has appended.
    #[inline]
    pub fn fence(&self) {
        let made = self.made.load(Acquire);
        if made > self.placed.load(Acquire) {
            self.wait();
            self.placed.fetch_max(made, Release);
        }
    }

    /// An exact size is given only once the records that it counts are older than the clocks' error.
    #[cold]
    pub fn wait(&self) {
        self.relied_on.store(true, Relaxed);
        let _ = libc::unnoticed(|| size(self.anchor.load(Relaxed))).map_err(|it| self.fail(it));
    }

    pub fn fail(&self, error: c_int) {
        self.failure.store(error, Relaxed);
    }
}

pub struct Appender {
    pub order: &'static Order,
    /// The process's rank in the whole job.
    pub task: c_int,
    /// Opened at the first append, since other writes to an active file are slow.
    fd: Option<c_int>,
}

impl Appender {
    /// None unless the file is on a mount that can serve it.
    ///
    /// # Safety
    /// The path must end in a NUL.
    pub unsafe fn open(path: *const c_char, task: c_int, order: &'static Order) -> Option<Self> {
        // SAFETY: the caller's promise.
        let anchor = checked(unsafe { sys::open(path, sys::O_CLOEXEC) }).ok()?;
        order.anchor.store(anchor, Relaxed);
        order.relied_on.store(false, Relaxed);
        let appender = Self { order, task, fd: None };
        appender.introduce(anchor).ok().map(|()| appender)
    }

    /// # Safety
    /// As above.
    pub unsafe fn is_on_mount(path: *const c_char) -> bool {
        // SAFETY: no value is asked for.
        unsafe {
            sys::getxattr(path, c"system.plait.mount".as_ptr(), core::ptr::null_mut(), 0) >= 0
        }
    }

    fn introduce(&self, fd: c_int) -> Result {
        say(fd, format_args!(r#"{{"Task":{}}}"#, self.task)).map(drop)
    }

    fn fd(&mut self) -> Result<c_int> {
        if let Some(fd) = self.fd {
            return Ok(fd);
        }
        let mut path = [0; 32];
        let _ = write!(Text(&mut path, 0), "/proc/self/fd/{}", self.order.anchor.load(Relaxed));
        let flags = libc::O_WRONLY | libc::O_APPEND | sys::O_CLOEXEC;
        // SAFETY: the path ends in a NUL.
        let fd = checked(unsafe { sys::open(path.as_ptr().cast(), flags) })?;
        // SAFETY: it is this value's own.
        self.introduce(fd).inspect_err(|_| _ = unsafe { shim::close(fd) })?;
        Ok(*self.fd.insert(fd))
    }

    pub fn size(&self) -> Result<u64> {
        size(self.order.anchor.load(Relaxed))
    }

    /// As one record.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Result {
        let fd = self.fd()?;
        // SAFETY: so many bytes are there.
        let write = || unsafe { shim::write(fd, bytes.as_ptr(), bytes.len()) };
        let written =
            core::iter::repeat_with(write).find(|it| *it >= 0 || sys::errno() != sys::EINTR);
        self.order.made.fetch_add(1, Release);
        match written {
            Some(len) if len == bytes.len() as isize => Ok(()),
            Some(0..) => Err(sys::EIO),
            _ => Err(sys::errno()),
        }
    }

    /// Appends records for other tasks, each given with its task and process.
    pub fn append_rows<'a>(
        &mut self,
        rows: impl Iterator<Item = (c_int, c_int, &'a [u8])>,
    ) -> Result {
        /// Of one row's numbers, and of what closes the list.
        const LONGEST_JSON: usize = 48;
        let mut rows = rows.filter(|(.., bytes)| !bytes.is_empty()).peekable();
        while rows.peek().is_some() {
            let mut buffer = [b' '; JSON_LEN + BYTES_LEN];
            let (json, mut room) = buffer.split_at_mut(JSON_LEN);
            let (mut json, mut before) = (Text(json, 0), r#"{"Rows":["#);
            while let Some((task, pid, bytes)) =
                rows.next_if(|(.., it)| it.len() <= room.len() && json.1 + LONGEST_JSON < JSON_LEN)
            {
                let _ = write!(json, "{before}[{task},{pid},{}]", bytes.len());
                let place;
                ((place, room), before) = (room.split_at_mut(bytes.len()), ",");
                place.copy_from_slice(bytes);
            }
            let _ = json.write_str("]}");
            ask(self.fd()?, &mut buffer)?;
        }
        Ok(())
    }

    /// Makes this task's appends durable, and gives any failure since the last sync.
    pub fn sync(&mut self) -> Result {
        let made = self.order.made.load(Acquire);
        if let Some(fd) = self.fd {
            checked(sys::fdatasync(fd))?;
            self.order.placed.fetch_max(made, Release);
            if say(fd, format_args!(r#""Late""#))? && self.order.relied_on.load(Relaxed) {
                return Err(LATE);
            }
        }
        Some(self.order.failure.swap(0, Relaxed)).filter(|it| *it != 0).map_or(Ok(()), Err)
    }

    /// No append is to be expected for now, and other writes count on where the last ones are.
    pub fn rest(&mut self) {
        if let Some(fd) = self.fd {
            self.order.relied_on.store(true, Relaxed);
            let _ = self.sync().map_err(|error| self.order.fail(error));
            // SAFETY: it is this value's own.
            unsafe { shim::close(fd) };
            self.fd = None;
        }
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        self.order.placed.fetch_max(self.order.made.load(Acquire), Release);
        self.order.failure.store(0, Relaxed);
        for fd in self.fd.into_iter().chain([self.order.anchor.load(Relaxed)]) {
            // SAFETY: they are this value's own.
            unsafe { shim::close(fd) };
        }
    }
}
