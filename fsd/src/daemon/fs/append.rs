//! The append path. While the journal has room it touches neither the network nor the backing.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use plaitfs_config::Pointer;
use plaitfs_engine::journal::{Append, Journal, Refusal, Source};
use plaitfs_engine::protocol::{Command, Outcome};
use plaitfs_engine::{Error, FileKey, Result, Stamp, StreamId};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::attrs::View;
use super::callers::LastCall;
use super::handles::Handle;
use super::nodes::reopen;
use super::waits::{POLL, for_a_program};
use super::{Caller, Fs};

/// Where a handle's appends go.
#[derive(Default)]
pub enum Route {
    #[default]
    Unknown,
    Journal(Joined),
    /// Straight to a file that has no name left, and so no other rank.
    Direct,
}

/// A handle on a stream, given back on drop.
pub struct Joined {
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
    fn is_append(&self, handle: &Handle) -> bool {
        let sequential =
            handle.rule.pointer == Pointer::Shared && self.offset >= handle.floor.load(Relaxed);
        !self.mapped && (self.flags.contains(OFlags::APPEND) || sequential)
    }

    fn is_synchronous(&self) -> bool {
        self.flags.bits() & libc::O_DSYNC as u32 != 0
    }
}

impl Handle {
    pub fn stream(&self) -> Option<(FileKey, StreamId)> {
        if let Route::Journal(joined) = &*self.route.lock() {
            Some((joined.key, joined.stream))
        } else {
            None
        }
    }
}

impl Fs {
    /// Registers this rank as one of the file's writers, unless it is already.
    pub(super) fn join(
        &self,
        caller: &Caller,
        handle: &Handle,
        file: &File,
        view: &View,
    ) -> Result<()> {
        if handle.node.foreign {
            let error = Error::new(
                Errno::XDEV,
                "cannot append to a file on another filesystem inside the backing",
            );
            tracing::warn!("{:?}: {error}", self.nodes.path(&handle.node));
            return Err(error);
        }
        let (journal, id) = (self.journal.clone(), handle.id);
        let route = move |outcome| match outcome {
            Outcome::Opened { key, stream } => {
                Route::Journal(Joined { journal, key, stream, handle: id })
            }
            _ => Route::Direct,
        };
        let key = view.listing.key;
        let route = match view
            .listing
            .head()
            .and_then(|head| self.journal.reopen(key, &head, view.len()))
        {
            Some(stream) => route(Outcome::Opened { key, stream }),
            None => {
                self.ensure_innermost(&handle.node, view)?;
                let anchor = self.anchor(&handle.node, file, view)?;
                self.command_then(caller, Command::Open(anchor), route)?
            }
        };
        // An error of the backing can look like the loss of a file's last name.
        if matches!(route, Route::Direct) && self.fresh_view(&handle.node, file)?.links() > 0 {
            return Err(Error::new(Errno::IO, "the backing would not link a file that has a name"));
        }
        *handle.route.lock() = route;
        Ok(())
    }

    /// Makes records of what a handle has left unfinished, and gives its file's key if it appends.
    pub(super) fn seal(&self, handle: &Handle) -> Option<FileKey> {
        let (key, stream) = handle.stream()?;
        self.journal.seal_handle(stream, handle.id, Stamp::now());
        Some(key)
    }

    /// Appends if that needs no waiting. Gives None if it does, and [`Fs::write`] must follow.
    pub fn try_append(&self, caller: &Caller, piece: &Piece<&[u8]>) -> Option<Result<()>> {
        let handle = self.handle(piece.handle).ok()?;
        if let Some(outcome) = handle.role.gather(piece.bytes) {
            return Some(outcome);
        }
        self.take_in_hand(caller, &handle.node);
        let privileged = piece.drop_privileges && handle.node.is_privileged();
        let (_, stream) = handle
            .stream()
            .filter(|_| piece.is_append(&handle) && !piece.is_synchronous() && !privileged)?;
        match self
            .offer(caller, &handle, piece, |append, call| self.take(&handle, stream, append, call))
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
        handle: &Handle,
        stream: StreamId,
        append: &mut Append<'_>,
        call: &mut Option<LastCall>,
    ) -> Result<(), Refusal> {
        match self.journal.append(stream, append) {
            Ok(()) => {
                *handle.node.last_call.lock() = call.take();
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
        handle: &Handle,
        piece: &Piece<impl AsRef<[u8]>>,
        take: impl FnOnce(&mut Append<'_>, &mut Option<LastCall>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (bytes, node) = (piece.bytes.as_ref(), &handle.node);
        let stamp = Stamp::now();
        let writer = self.writers.writer(caller, piece.process, stamp);
        let last = node.last_call.lock().clone();
        let (continues, more, mut call) = self.callers.examine(caller, last.as_ref(), bytes.len());
        let source = Source { handle: handle.id, process: piece.process };
        take(
            &mut Append {
                source,
                writer,
                records: handle.rule.records,
                stamp,
                bytes,
                continues,
                more,
            },
            &mut call,
        )?;
        node.appended.store(stamp.0, Relaxed);
        self.journal_ns.fetch_add(Stamp::now().since(stamp).as_nanos() as u64, Relaxed);
        handle.watch.appended();
        handle.floor.store(piece.offset + bytes.len() as u64, Relaxed);
        Ok(())
    }

    pub fn write(&self, caller: &Caller, piece: &Piece<impl AsRef<[u8]>>) -> Result<()> {
        let handle = self.handle(piece.handle)?;
        let appends = piece.is_append(&handle);
        let written = self.write_piece(caller, &handle, piece, appends);
        if written.is_err() || !appends {
            self.call_has_returned(caller, &handle.node);
        }
        written?;
        // The kernel sends no fsync for a direct write. A piece with more to come is synced with the last.
        let last = || handle.node.last_call.lock().clone();
        if piece.is_synchronous() && !last().is_some_and(|call| appends && call.is_unfinished()) {
            self.call_has_returned(caller, &handle.node);
            self.sync(caller, &handle, true)?;
        }
        Ok(())
    }

    fn write_piece(
        &self,
        caller: &Caller,
        handle: &Handle,
        piece: &Piece<impl AsRef<[u8]>>,
        appends: bool,
    ) -> Result<()> {
        if piece.drop_privileges {
            if self.site_wide && !appends {
                // Another rank may have changed the mode, and the backing lets root's writes keep it.
                self.current(caller, handle)?;
            }
            self.drop_privileges(&handle.node)?;
        }
        if appends {
            self.offer(caller, handle, piece, |append, call| {
                self.append(caller, handle, append, call)
            })
        } else {
            self.write_at(caller, handle, piece.offset, piece.bytes.as_ref())
        }
    }

    fn append(
        &self,
        caller: &Caller,
        handle: &Handle,
        append: &mut Append<'_>,
        call: &mut Option<LastCall>,
    ) -> Result<()> {
        let since = Instant::now();
        loop {
            // The answer unlocks the file, and a piece after it could land inside another's call.
            let take = |(_, stream)| (stream, self.take(handle, stream, append, call));
            match self.before_answer(caller, || handle.stream().map(take))? {
                Some((_, Ok(()))) => return Ok(()),
                Some((_, Err(Refusal::Failed(error)))) => return Err(error),
                Some((stream, Err(Refusal::Full))) => {
                    self.journal.wait_for_room(POLL);
                    self.go_on(caller, since)
                        .inspect_err(|error| self.journal.abandon(stream, append, error))?;
                }
                Some((_, Err(Refusal::Stale))) | None => {
                    self.go_on(caller, since)?;
                    let (file, view) = self.current(caller, handle)?;
                    if matches!(*handle.route.lock(), Route::Direct) {
                        let mut file = File::from(reopen(&file, OFlags::WRONLY | OFlags::APPEND)?);
                        return Ok(file.write_all(append.bytes)?);
                    }
                    self.join(caller, handle, &file, &view)?;
                }
            }
            append.stamp = Stamp::now();
        }
    }
}
