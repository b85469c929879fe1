//! The append path. While the journal has room it touches neither the network nor the backing.

mod bypass;
mod calls;
mod cursor;
mod probes;
mod pulse;
mod tasks;
mod writers;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use plaitfs_config::Records;
use plaitfs_engine::format::Writer;
use plaitfs_engine::journal::{Append, Journal, Refusal, Source, Tally};
use plaitfs_engine::protocol::{Command, Outcome};
use plaitfs_engine::{Calendar, Error, FileKey, Result, Stamp, StreamId, Watch, access};
use rustix::fs::OFlags;
use rustix::io::Errno;

use self::calls::{Calls, LastCall};
pub use self::cursor::{Claim, Cursor, Way};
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
    records: Records,
    route: Mutex<Route>,
    /// Present if its writes may be appends without `O_APPEND`.
    pub cursor: Option<Arc<Cursor>>,
    /// The process that last appended through it.
    last_pid: AtomicU32,
    /// Of the records that a sync must report as set aside.
    watch: Watch,
    /// Set if it serves an MPI task: who that is, and how often the stream had been late by then.
    task: OnceLock<(Writer, u64)>,
}

/// A file's end, as this rank's writers know it.
#[derive(Default)]
struct Tail {
    /// The size that the kernel was last told, or has written up to since.
    told: AtomicU64,
    cursors: Mutex<Vec<Weak<Cursor>>>,
    last_call: Mutex<Option<LastCall>>,
}

fn tail(node: &Node) -> &Tail {
    node.slots.get()
}

fn cursors(node: &Node) -> Vec<Arc<Cursor>> {
    tail(node).cursors.lock().iter().filter_map(Weak::upgrade).collect()
}

/// See [`Tail::told`].
pub fn told(node: &Node) -> &AtomicU64 {
    &tail(node).told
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
    pub fn way(&self, handle: &Appender) -> Way {
        match &handle.cursor {
            _ if self.mapped => Way::Positional,
            _ if self.flags.contains(OFlags::APPEND) => Way::Append(None),
            Some(cursor) => {
                cursor.way(self.offset, self.bytes.as_ref(), told(&handle.node).load(Relaxed))
            }
            None => Way::Positional,
        }
    }

    pub fn is_synchronous(&self) -> bool {
        self.flags.bits() & libc::O_DSYNC as u32 != 0
    }
}

impl Appender {
    pub fn is_direct(&self) -> bool {
        matches!(*self.route.lock(), Route::Direct)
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
        Ok(Self { names, waits, journal, calls, writers, pulse, journal_ns })
    }

    /// The nanoseconds that appends have spent here.
    pub fn journal_time(&self) -> u64 {
        self.journal_ns.load(Relaxed)
    }

    pub fn calendar(&self) -> &Calendar {
        &self.journal.calendar
    }

    pub fn appender(
        &self,
        id: u64,
        node: Arc<Node>,
        records: Records,
        cursor: Option<Cursor>,
    ) -> Appender {
        let (watch, cursor) = (self.journal.losses.watch(), cursor.map(Arc::new));
        if let Some(cursor) = &cursor {
            let mut cursors = tail(&node).cursors.lock();
            cursors.retain(|other| other.strong_count() > 0);
            cursors.push(Arc::downgrade(cursor));
        }
        let (route, last_pid, task) = Default::default();
        Appender { id, node, records, route, cursor, last_pid, watch, task }
    }

    /// Registers this rank as one of the file's writers, unless it is already.
    pub fn join(&self, caller: &Caller, handle: &Appender, file: &File, view: &View) -> Result<()> {
        if handle.node.foreign {
            let message = "cannot append to a file on another filesystem inside the backing";
            let error = Error::new(Errno::XDEV, message);
            tracing::warn!("{:?}: {error}", self.names.path(&handle.node));
            return Err(error);
        }
        self.names.ensure_shared(&handle.node, file)?;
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
        match (&handle.cursor, &route) {
            (Some(cursor), Route::Journal(joined)) => {
                let stretches = self.journal.stretches(joined.stream);
                if stretches > 0 {
                    // The last may be under way, and must show in any size that the descriptor is given.
                    self.waits.merge(
                        caller,
                        &self.names.fresh_view(&handle.node, file)?.listing,
                        false,
                    )?;
                }
                cursor.joined(stretches);
            }
            (Some(cursor), _) => cursor.turn_positional(),
            (None, _) => {}
        }
        *handle.route.lock() = route;
        Ok(())
    }

    /// Makes records of what a handle has left unfinished, and gives its file's key if it appends.
    pub fn seal(&self, caller: &Caller, handle: &Appender) -> Option<FileKey> {
        self.call_has_returned(caller, &handle.node);
        let (key, stream) = handle.stream()?;
        self.journal.date_held(stream, |source| source.handle == handle.id);
        self.journal.seal_handle(stream, handle.id, Stamp::now());
        Some(key)
    }

    /// A process closes a descriptor. Gives the error of a record that had to be dropped.
    pub fn flush(&self, caller: &Caller, handle: &Appender, process: u64) -> Result<()> {
        self.call_has_returned(caller, &handle.node);
        let Some((_, stream)) = handle.stream() else { return Ok(()) };
        let source = Source { handle: handle.id, process };
        self.journal.date_held(stream, |other| other == source);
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

    /// As [`Self::publish`], and fails if any are set aside meanwhile.
    pub fn sync_all(&self, caller: &Caller) -> Result<()> {
        let lost = self.journal.losses.bytes();
        self.publish(caller)?;
        if self.journal.losses.bytes() == lost { Ok(()) } else { Err(Errno::IO.into()) }
    }

    /// Whether an edit may have changed these offsets since one of the handle's appends.
    pub fn was_edited(&self, handle: &Appender, since: Claim, span: Range<u64>) -> bool {
        handle
            .stream()
            .is_some_and(|(_, stream)| self.journal.was_edited(stream, since.stamp, span))
    }

    /// See [`access::size`].
    pub fn size(&self, view: &View) -> (Tally, Option<Command>) {
        access::size(&self.journal, &view.listing)
    }

    /// The bytes of the caller's partial lines, which only it can read.
    pub fn held_len(&self, caller: &Caller, view: &View) -> u64 {
        self.journal.held_len(view.listing.key, || caller.pid())
    }

    /// Makes records of them, or of `all` that it has left unfinished.
    pub fn seal_process(&self, caller: &Caller, view: &View, all: bool) {
        self.call_has_returned(caller, &view.node);
        self.journal.seal_process(view.listing.key, all, || caller.pid());
    }

    /// The caller has been told a file's size.
    pub fn show(&self, caller: &Caller, node: &Node, size: u64) {
        let cursors = cursors(node);
        let pid = (!cursors.is_empty()).then(|| caller.pid());
        cursors.iter().filter(|cursor| Some(cursor.pid) == pid).for_each(|it| it.show(size));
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
        let Way::Append(stretches) = piece.way(handle) else { return None };
        let (_, stream) = handle.stream().filter(|_| !piece.is_synchronous() && !privileged)?;
        let take = |append: &mut Append<'_>, call: &mut _| self.take(handle, stream, append, call);
        match self.offer(caller, handle, (piece, stretches), take) {
            Ok(()) => Some(Ok(())),
            Err(Refusal::Failed(error)) => {
                self.call_has_returned(caller, &handle.node);
                Some(Err(error))
            }
            Err(Refusal::Full | Refusal::Stale | Refusal::Stretched) => None,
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
        (piece, stretches): (&Piece<impl AsRef<[u8]>>, Option<u64>),
        take: impl FnOnce(&mut Append<'_>, &mut Option<LastCall>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (bytes, node) = (piece.bytes.as_ref(), &handle.node);
        let stamp = Stamp::now();
        let writer = handle.attribute(self.writers.writer(caller, piece.process, stamp));
        let last = tail(node).last_call.lock().clone();
        let (continues, more, mut call) = self.calls.examine(caller, last.as_ref(), bytes.len());
        let source = Source { handle: handle.id, process: piece.process };
        if ![0, writer.pid].contains(&handle.last_pid.swap(writer.pid, Relaxed)) {
            self.inherit_fragment(handle, source, writer.pid);
        }
        if stretches.is_some() {
            self.seal_before(handle, source, (writer.pid, piece.offset));
        }
        let (records, date) = (handle.records(), self.calendar().now());
        let mut append =
            Append { source, writer, records, stamp, date, stretches, bytes, continues, more };
        take(&mut append, &mut call)?;
        self.journal_ns.fetch_add(Stamp::now().since(stamp).as_nanos() as u64, Relaxed);
        handle.watch.appended();
        told(node).fetch_max(piece.offset + bytes.len() as u64, Relaxed);
        if let Some(cursor) = &handle.cursor {
            let (offset, len, crc) = (piece.offset, bytes.len(), crc32fast::hash(bytes));
            cursor.appended(Claim { offset, len, crc, source, stamp });
        }
        Ok(())
    }

    /// A write that starts where another's held bytes end must come after them.
    fn seal_before(&self, handle: &Appender, source: Source, (pid, offset): (u32, u64)) {
        let ending_here = |cursor: &Arc<Cursor>| cursor.last().filter(|last| last.end() == offset);
        let goes_on =
            handle.cursor.as_ref().and_then(ending_here).is_some_and(|it| it.source == source);
        let Some((key, stream)) = handle.stream().filter(|_| !goes_on) else { return };
        for before in cursors(&handle.node).iter().filter_map(ending_here) {
            self.journal.seal_source(stream, before.source);
        }
        self.journal.seal_process(key, false, || pid);
    }

    /// Lets a command end the line that its script has begun.
    fn inherit_fragment(&self, handle: &Appender, source: Source, pid: u32) {
        let Some((_, stream)) = handle.stream() else { return };
        let fragments = self.journal.fragments(stream, source);
        let left_by = |ancestor| fragments.iter().find(|(_, pid)| *pid == ancestor);
        if !fragments.is_empty()
            && let Some((from, _)) = writers::ancestors(pid).find_map(left_by)
        {
            self.journal.hand_over(stream, *from, source);
        }
    }

    /// Waits for room, and joins the file, as `current` finds it, if the handle has no stream. Says whether
    /// it has appended, which it has not if the file was stretched.
    pub fn append(
        &self,
        caller: &Caller,
        handle: &Appender,
        piece: (&Piece<impl AsRef<[u8]>>, Option<u64>),
        current: impl Fn() -> Result<(Arc<File>, View)>,
    ) -> Result<bool> {
        let since = Instant::now();
        let offered = self.offer(caller, handle, piece, |append, call| {
            loop {
                // The answer unlocks the file, and a piece after it could land inside another's call.
                let take = |(_, stream)| (stream, self.take(handle, stream, append, call));
                match self.waits.before_answer(caller, || handle.stream().map(take))? {
                    Some((_, Ok(()))) => return Ok(()),
                    Some((_, Err(Refusal::Stretched))) => return Err(None),
                    Some((_, Err(Refusal::Failed(error)))) => return Err(Some(error)),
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
                            return Ok(file.write_all(append.bytes).map_err(Error::from)?);
                        }
                        self.join(caller, handle, &file, &view)?;
                    }
                }
                append.stamp = Stamp::now();
            }
        });
        offered.map(|()| true).or_else(|error| error.map_or(Ok(false), Err))
    }
}
