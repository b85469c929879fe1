//! A file on a mount: each call in its blocking and non-blocking form.

use std::io::{BufReader, Read, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::Mutex;

use crate::handle::{COPY_LEN, Handle};
use crate::queue::Queue;
use crate::series::Series;
use crate::{Amount, Error, Group, Request, Result, Share, View};

/// What a handle may do. Both modes that write create the file if need be, and never truncate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Only read.
    Read,
    /// Only write.
    Write,
    /// Both.
    ReadWrite,
}

/// A handle on a file on a plaitfs mount.
///
/// Its calls take effect in the order in which they were made, blocking or not, except that later calls
/// do not wait for a collective one: an ordered read or write, or [`File::read_at_all`]. Only one of
/// those may be open at a time, but for [started ordered writes](File::start_write_ordered). Dropping the
/// handle waits for the other calls that it has started.
#[derive(Debug)]
pub struct File {
    handle: Handle,
    queue: Queue,
    collective: Mutex<Weak<Open>>,
}

/// A collective call is open for as long as this lives. Started ordered writes share one.
struct Open(Option<Arc<Series>>);

/// For the blocking calls, which nothing can cancel.
static NEVER: AtomicBool = AtomicBool::new(false);

impl File {
    /// Opens a file. It is not collective: each task opens the file when it likes.
    pub fn open(path: impl AsRef<Path>, mode: Mode) -> Result<Self> {
        let handle = Handle::open(path.as_ref(), mode)?;
        Ok(Self { handle, queue: Queue::default(), collective: Mutex::default() })
    }

    /// Sets the group of the ordered calls. Without one, they use [`Group::from_env`].
    pub fn in_group(mut self, group: Group) -> Self {
        self.handle.group = Some(group);
        self
    }

    /// Makes later reads see only the view's bytes. Offsets count those bytes, and so does the shared
    /// pointer: as in MPI, all who use that must have the same view.
    pub fn set_view(&mut self, view: Option<View>) {
        self.handle.view = view;
    }

    /// Appends, as one `write` would, and with the same promises.
    pub fn write_shared(&self, bytes: &[u8]) -> Result<()> {
        self.in_turn(self.writer()?).write_shared(bytes)
    }

    /// Appends this task's part of a round, which may be empty. Returns when the parts of all the
    /// group's tasks are in the file, together and in task order, and on stable storage.
    pub fn write_ordered(&self, part: &[u8]) -> Result<()> {
        let (handle, _open) = (self.writer()?, self.open_collective()?);
        self.in_turn(handle).write_ordered(part)
    }

    /// Like [`File::write_ordered`], for a part that need not fit in memory.
    pub fn write_ordered_from(&self, part: impl Read) -> Result<()> {
        let (handle, _open) = (self.writer()?, self.open_collective()?);
        self.in_turn(handle).write_ordered(BufReader::with_capacity(COPY_LEN as usize, part))
    }

    /// Takes what comes next at the shared pointer. It is empty if nothing is left.
    pub fn read_shared(&self, amount: Amount) -> Result<Vec<u8>> {
        collect(|bytes| self.read_shared_to(amount, bytes))
    }

    /// Like [`File::read_shared`], for more than fits in memory. Gives how many units it took.
    pub fn read_shared_to(&self, amount: Amount, mut output: impl Write) -> Result<u64> {
        self.in_turn(self.reader()?).read_shared(amount, &mut output)
    }

    /// Waits for all the group's tasks, and gives this one's share.
    pub fn read_ordered(&self, share: Share) -> Result<Vec<u8>> {
        collect(|bytes| self.read_ordered_to(share, bytes))
    }

    /// Like [`File::read_ordered`], for more than fits in memory. Gives the number of bytes.
    pub fn read_ordered_to(&self, share: Share, mut output: impl Write) -> Result<u64> {
        let (handle, _open) = (self.reader()?, self.open_collective()?);
        self.in_turn(handle).read_ordered(share, &mut output, &NEVER)
    }

    /// Fills as much of `buffer` as the file has from `offset` on, and gives the count.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.in_turn(self.reader()?).read_at(buffer, offset)
    }

    /// Like [`File::read_at`], but ranks that read the same bytes at about the same time get them from
    /// the backing only once. It needs no group, and waits for no other task.
    pub fn read_at_all(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let (handle, _open) = (self.reader()?, self.open_collective()?);
        self.in_turn(handle).read_at_all(buffer, offset)
    }

    /// Puts all that this rank has appended to the file on the backing's stable storage.
    pub fn sync(&self) -> Result<()> {
        self.in_turn(&self.handle).sync()
    }

    /// Where the shared pointer is.
    pub fn position(&self) -> Result<u64> {
        self.in_turn(self.reader()?).position()
    }

    /// Moves the shared pointer, for everybody.
    pub fn seek(&self, offset: u64) -> Result<()> {
        self.in_turn(self.reader()?).seek(offset)
    }

    /// Starts [`File::write_shared`].
    pub fn start_write_shared(&self, bytes: Vec<u8>) -> Result<Request<()>> {
        self.start(self.writer()?, move |handle| handle.write_shared(&bytes))
    }

    /// Starts [`File::write_ordered`]. More may be started before this one is waited for: each is the task's
    /// part of the next round, and rounds that all the tasks have started land together, which is far faster.
    ///
    /// If one fails or is cancelled, the later ones fail too, since each would join the wrong round. So does
    /// any that is started before all of them have been waited for or dropped.
    pub fn start_write_ordered(&self, part: Vec<u8>) -> Result<Request<()>> {
        let (open, series) = self.open_series(self.writer()?)?;
        let running = open.clone();
        let work = move |_: &AtomicBool| {
            drop(running);
            Ok(())
        };
        let (request, shared) = Request::new(Box::new(work), Some(open));
        let queued = series.clone();
        series.admit(|| self.queue.push(move || queued.push(part, shared))).map(|()| request)
    }

    /// Starts [`File::read_shared`].
    pub fn start_read_shared(&self, amount: Amount) -> Result<Request<Vec<u8>>> {
        self.start(self.reader()?, move |handle| collect(|bytes| handle.read_shared(amount, bytes)))
    }

    /// Starts [`File::read_ordered`].
    pub fn start_read_ordered(&self, share: Share) -> Result<Request<Vec<u8>>> {
        self.start_collective(self.reader()?, move |handle, cancelled| {
            collect(|bytes| handle.read_ordered(share, bytes, cancelled))
        })
    }

    /// Starts [`File::read_at`]. The buffer comes back, cut to what was read.
    pub fn start_read_at(&self, buffer: Vec<u8>, offset: u64) -> Result<Request<Vec<u8>>> {
        self.start(self.reader()?, move |handle| {
            fill(buffer, |buffer| handle.read_at(buffer, offset))
        })
    }

    /// Starts [`File::read_at_all`]. The buffer comes back, cut to what was read.
    pub fn start_read_at_all(&self, buffer: Vec<u8>, offset: u64) -> Result<Request<Vec<u8>>> {
        self.start_collective(self.reader()?, move |handle, _| {
            fill(buffer, |buffer| handle.read_at_all(buffer, offset))
        })
    }

    /// Starts [`File::sync`].
    pub fn start_sync(&self) -> Result<Request<()>> {
        self.start(&self.handle, Handle::sync)
    }

    fn reader(&self) -> Result<&Handle> {
        if self.handle.mode() == Mode::Write { Err(Error::WriteOnly) } else { Ok(&self.handle) }
    }

    fn writer(&self) -> Result<&Handle> {
        if self.handle.mode() == Mode::Read { Err(Error::ReadOnly) } else { Ok(&self.handle) }
    }

    fn in_turn<'a>(&self, handle: &'a Handle) -> &'a Handle {
        self.queue.catch_up();
        handle
    }

    fn open_collective(&self) -> Result<Arc<Open>> {
        let (mut last, open) = (self.collective.lock(), Arc::new(Open(None)));
        if last.upgrade().is_some() {
            return Err(Error::CollectiveOpen);
        }
        *last = Arc::downgrade(&open);
        Ok(open)
    }

    /// Joins the ordered writes that are open, if there are any.
    fn open_series(&self, handle: &Handle) -> Result<(Arc<Open>, Arc<Series>)> {
        let mut last = self.collective.lock();
        let open =
            last.upgrade().unwrap_or_else(|| Arc::new(Open(Some(Series::new(handle.clone())))));
        *last = Arc::downgrade(&open);
        let series = open.0.clone().filter(|series| series.is_for(&handle.group));
        Ok((open, series.ok_or(Error::CollectiveOpen)?))
    }

    fn start<T: Send + 'static>(
        &self,
        handle: &Handle,
        call: impl FnOnce(&Handle) -> Result<T> + Send + 'static,
    ) -> Result<Request<T>> {
        let handle = handle.clone();
        let (request, shared) = Request::new(Box::new(move |_| call(&handle)), None);
        self.queue.push(move || shared.run()).map(|()| request)
    }

    fn start_collective<T: Send + 'static>(
        &self,
        handle: &Handle,
        call: impl FnOnce(&Handle, &AtomicBool) -> Result<T> + Send + 'static,
    ) -> Result<Request<T>> {
        let (handle, open) = (handle.clone(), self.open_collective()?);
        let running = open.clone();
        let work = move |cancelled: &AtomicBool| {
            let _running = running;
            call(&handle, cancelled)
        };
        let (request, shared) = Request::new(Box::new(work), Some(open));
        let begin = move || {
            let aside = shared.clone();
            if let Err(error) = thread::Builder::new().spawn(move || aside.run()) {
                shared.finish(Err(error.into()));
            }
        };
        self.queue.push(begin).map(|()| request)
    }
}

fn collect(read: impl FnOnce(&mut Vec<u8>) -> Result<u64>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    read(&mut bytes).map(|_| bytes)
}

fn fill(mut buffer: Vec<u8>, read: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let len = read(&mut buffer)?;
    buffer.truncate(len);
    Ok(buffer)
}
