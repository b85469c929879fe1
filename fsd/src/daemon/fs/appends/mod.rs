//! The append path. While the journal has room it touches neither the network nor the backing.

mod bypass;
mod calls;
mod probes;
mod pulse;
mod writers;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plaitfs_config::{Pointer, Rule};
use plaitfs_engine::journal::{Append, Journal, Refusal, Source};
use plaitfs_engine::protocol::{Command, Outcome};
use plaitfs_engine::{Error, FileKey, Result, Stamp, StreamId, Watch, access};
use rustix::fs::OFlags;
use rustix::io::Errno;

use self::calls::{Calls, LastCall};
use self::writers::Writers;
use crate::fs::Caller;
use crate::fs::names::{Names, Node, View, reopen};
use crate::fs::waits::{POLL, Waits, for_a_program};

pub struct Appends {
    names: Arc<Names>,
    waits: Arc<Waits>,
    journal: Arc<Journal>,
    calls: Calls,
    writers: Writers,
    /// For preloaded processes to map.
    pulse: File,
    wall_skew: i64,
    journal_ns: AtomicU64,
}

/// Where a handle's appends go.
#[derive(Default)]
enum Route {
    #[default]
    Unknown,
    Journal(Joined),
    /// Straight to a file that has no name left, and so no other rank.
    Direct,
}

/// The side of an open file that appends.
pub struct Appender {
    id: u64,
    node: Arc<Node>,
    rule: Rule,
    route: Mutex<Route>,
    /// With a shared pointer, a write at or past this offset is an append.
    floor: AtomicU64,
    /// Of the records that a sync must report as set aside.
    watch: Watch,
}

/// The latest append to a file on this rank.
#[derive(Default)]
struct Tail {
    stamp: AtomicI64,
    last_call: Mutex<Option<LastCall>>,
}

fn tail(node: &Node) -> &Tail {
    node.slots.get()
}

/// A handle on a stream, given back on drop.
struct Joined {
    journal: Arc<Journal>,
    key: FileKey,
    stream: StreamId,
    handle: u64,
}

impl Drop for Joined {
    fn drop(&mut self) {
        self.journal.close(self.stream, self.handle, Stamp::now());
    }
}

/// One write request from the kernel: a whole `write` call, or a piece of a long one.
pub struct Piece<B> {
    pub handle: u64,
    /// The kernel's lock owner, which stands for the process.
    pub process: u64,
    pub offset: u64,
    pub bytes: B,
    /// The descriptor's flags at this moment.
    pub flags: OFlags,
    /// A dirty page of a mapping, which is never an append.
    pub mapped: bool,
    pub drop_privileges: bool,
}

impl Piece<&[u8]> {
    pub fn to_owned(&self) -> Piece<Vec<u8>> {
        let &Self { handle, process, offset, bytes, flags, mapped, drop_privileges } = self;
        Piece { handle, process, offset, bytes: bytes.to_vec(), flags, mapped, drop_privileges }
    }
}

impl<B: AsRef<[u8]>> Piece<B> {
    pub fn is_append(&self, handle: &Appender) -> bool {
        let sequential =
            handle.rule.pointer == Pointer::Shared && self.offset >= handle.floor.load(Relaxed);
        !self.mapped && (self.flags.contains(OFlags::APPEND) || sequential)
    }

    pub fn is_synchronous(&self) -> bool {
        self.flags.bits() & libc::O_DSYNC as u32 != 0
    }
}

impl Appender {
    pub fn is_direct(&self) -> bool {
        matches!(*self.route.lock(), Route::Direct)
    }

    /// Says whether a truncation is only Fortran's way to end a file at its own position, which with a
    /// shared pointer is not the file's end.
    pub fn ends_at(&self, len: u64) -> bool {
        let shared = self.rule.pointer == Pointer::Shared && self.stream().is_some();
        self.floor.swap(len, Relaxed) == len && shared && len > 0
    }

    pub fn close(&self) {
        *self.route.lock() = Route::Unknown;
    }

    pub fn stream(&self) -> Option<(FileKey, StreamId)> {
        let Route::Journal(joined) = &*self.route.lock() else { return None };
        Some((joined.key, joined.stream))
    }
}

impl Appends {
    pub fn new(names: Arc<Names>, waits: Arc<Waits>, journal: Arc<Journal>) -> Result<Self> {
        let drained = journal.clone();
        let pulse = pulse::spawn("lanes", move || drained.tend_lanes())?;
        let (calls, writers, journal_ns) = Default::default();
        let wall_skew = Stamp::wall_offset();
        Ok(Self { names, waits, journal, calls, writers, pulse, wall_skew, journal_ns })
    }

    /// The nanoseconds that appends have spent here.
    pub fn journal_time(&self) -> u64 {
        self.journal_ns.load(Relaxed)
    }

    pub fn appender(&self, id: u64, node: Arc<Node>, rule: Rule, len: u64) -> Appender {
        let watch = self.journal.losses.watch();
        Appender { id, node, rule, route: Mutex::default(), floor: len.into(), watch }
    }

    /// Registers this rank as one of the file's writers, unless it is already.
    pub fn join(&self, caller: &Caller, handle: &Appender, file: &File, view: &View) -> Result<()> {
        if handle.node.foreign {
            let message = "cannot append to a file on another filesystem inside the backing";
            let error = Error::new(Errno::XDEV, message);
            tracing::warn!("{:?}: {error}", self.names.path(&handle.node));
            return Err(error);
        }
        let (journal, id) = (self.journal.clone(), handle.id);
        let route = move |outcome| match outcome {
            Outcome::Opened { key, stream } => {
                Route::Journal(Joined { journal, key, stream, handle: id })
            }
            _ => Route::Direct,
        };
        let route = match access::reopen(&self.journal, &view.listing, view.len()) {
            Some(outcome) => route(outcome),
            None => {
                self.names.ensure_innermost(view)?;
                let open = Command::Open(self.names.anchor(file, view)?);
                self.waits.command_then(caller, open, route)?
            }
        };
        // An error of the backing can look like the loss of a file's last name.
        if matches!(route, Route::Direct) && self.names.fresh_view(&handle.node, file)?.links() > 0
        {
            return Err(Error::new(Errno::IO, "the backing would not link a file that has a name"));
        }
        *handle.route.lock() = route;
        Ok(())
    }

    /// Makes records of what a handle has left unfinished, and gives its file's key if it appends.
    pub fn seal(&self, caller: &Caller, handle: &Appender) -> Option<FileKey> {
        self.call_has_returned(caller, &handle.node);
        let (key, stream) = handle.stream()?;
        self.journal.seal_handle(stream, handle.id, Stamp::now());
        Some(key)
    }

    /// A process closes a descriptor. Gives the error of a record that had to be dropped.
    pub fn flush(&self, caller: &Caller, handle: &Appender, process: u64) -> Result<()> {
        self.call_has_returned(caller, &handle.node);
        let Some((_, stream)) = handle.stream() else { return Ok(()) };
        let source = Source { handle: handle.id, process };
        self.journal.flush(stream, source, Stamp::now()).map_err(for_a_program)
    }

    /// Fails if records of the file have been set aside.
    pub fn check_losses(&self, handle: &Appender, key: FileKey) -> Result<()> {
        self.journal.losses.check(Some(key), &handle.watch)
    }

    /// Merges all of this rank's records.
    pub fn publish(&self, caller: &Caller) -> Result<()> {
        if self.journal.usage().backlog_bytes > 0 {
            self.waits.command(caller, Command::Sync(None))?;
        }
        Ok(())
    }

    /// If this rank has records for the file: its length with them, and the last one's time since 1970.
    pub fn promised(&self, view: &View) -> Option<(u64, Duration)> {
        let len = self.journal.promised_len(view.listing.key)?;
        let bypassed = self.journal.last_bypassed(view.listing.key).unwrap_or_default();
        let last = tail(&view.node).stamp.load(Relaxed).max(bypassed.0);
        Some((len, Duration::from_nanos(last.saturating_add(self.wall_skew) as u64)))
    }

    /// Appends if that needs no waiting. Gives None if it does, and [`Self::append`] must follow.
    pub fn try_append(
        &self,
        caller: &Caller,
        handle: &Appender,
        piece: &Piece<&[u8]>,
    ) -> Option<Result<()>> {
        self.take_in_hand(caller, &handle.node);
        let privileged = piece.drop_privileges && handle.node.is_privileged();
        let at_once = piece.is_append(handle) && !piece.is_synchronous() && !privileged;
        let (_, stream) = handle.stream().filter(|_| at_once)?;
        match self
            .offer(caller, handle, piece, |append, call| self.take(handle, stream, append, call))
        {
            Ok(()) => Some(Ok(())),
            Err(Refusal::Failed(error)) => {
                self.call_has_returned(caller, &handle.node);
                Some(Err(error))
            }
            Err(Refusal::Full | Refusal::Stale) => None,
        }
    }

    /// On success, `call` becomes the file's latest.
    fn take(
        &self,
        handle: &Appender,
        stream: StreamId,
        append: &mut Append<'_>,
        call: &mut Option<LastCall>,
    ) -> Result<(), Refusal> {
        match self.journal.append(stream, append) {
            Ok(()) => {
                *tail(&handle.node).last_call.lock() = call.take();
                Ok(())
            }
            Err(Refusal::Failed(error)) => {
                self.journal.abandon(stream, append, &error);
                Err(Refusal::Failed(for_a_program(error)))
            }
            outcome => outcome,
        }
    }

    /// Hands a piece to `take`, together with what is known of the call that it belongs to.
    fn offer<E>(
        &self,
        caller: &Caller,
        handle: &Appender,
        piece: &Piece<impl AsRef<[u8]>>,
        take: impl FnOnce(&mut Append<'_>, &mut Option<LastCall>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (bytes, node) = (piece.bytes.as_ref(), &handle.node);
        let stamp = Stamp::now();
        let writer = self.writers.writer(caller, piece.process, stamp);
        let last = tail(node).last_call.lock().clone();
        let (continues, more, mut call) = self.calls.examine(caller, last.as_ref(), bytes.len());
        let source = Source { handle: handle.id, process: piece.process };
        let records = handle.rule.records;
        take(&mut Append { source, writer, records, stamp, bytes, continues, more }, &mut call)?;
        tail(node).stamp.store(stamp.0, Relaxed);
        self.journal_ns.fetch_add(Stamp::now().since(stamp).as_nanos() as u64, Relaxed);
        handle.watch.appended();
        handle.floor.store(piece.offset + bytes.len() as u64, Relaxed);
        Ok(())
    }

    /// Waits for room, and joins the file, as `current` finds it, if the handle has no stream.
    pub fn append(
        &self,
        caller: &Caller,
        handle: &Appender,
        piece: &Piece<impl AsRef<[u8]>>,
        current: impl Fn() -> Result<(Arc<File>, View)>,
    ) -> Result<()> {
        let since = Instant::now();
        self.offer(caller, handle, piece, |append, call| {
            loop {
                // The answer unlocks the file, and a piece after it could land inside another's call.
                let take = |(_, stream)| (stream, self.take(handle, stream, append, call));
                match self.waits.before_answer(caller, || handle.stream().map(take))? {
                    Some((_, Ok(()))) => return Ok(()),
                    Some((_, Err(Refusal::Failed(error)))) => return Err(error),
                    Some((stream, Err(Refusal::Full))) => {
                        self.journal.wait_for_room(POLL);
                        self.waits
                            .go_on(caller, since)
                            .inspect_err(|error| self.journal.abandon(stream, append, error))?;
                    }
                    Some((_, Err(Refusal::Stale))) | None => {
                        self.waits.go_on(caller, since)?;
                        let (file, view) = current()?;
                        if handle.is_direct() {
                            let mut file =
                                File::from(reopen(&file, OFlags::WRONLY | OFlags::APPEND)?);
                            return Ok(file.write_all(append.bytes)?);
                        }
                        self.join(caller, handle, &file, &view)?;
                    }
                }
                append.stamp = Stamp::now();
            }
        })
    }
}
