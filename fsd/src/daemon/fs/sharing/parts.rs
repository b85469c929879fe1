//! A handle's part in an ordered round.
//!
//! The kernel locks a file during each write to it, so a write only fills the part's buffer. The waiting
//! is done in calls that take no lock, and appends go on meanwhile.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};

use parking_lot::MutexGuard;
use plaitfs::cli::invalid;
use plaitfs_client::wire::{CHUNK, Span};
use plaitfs_client::{Group, Share, View};
use plaitfs_engine::protocol::{Command, MAX_BLOCK, Outcome, PartStep, Seat};
use plaitfs_engine::{Error, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Role;
use crate::driver::Engine;
use crate::fs::handles::Handle;
use crate::fs::waits::POLL;
use crate::fs::{Caller, Fs};

const _: () = assert!(CHUNK as u64 <= MAX_BLOCK);

/// Dropping it withdraws it, as when its process is killed.
pub struct Part {
    id: u64,
    /// None once the round is over.
    engine: Option<Engine>,
    buffer: Vec<u8>,
    /// Present once it has been offered.
    outcome: Option<Receiver<Result<Outcome>>>,
}

impl Part {
    fn cancel(&mut self) {
        if let Some(engine) = self.engine.take() {
            engine.submit(Command::Part(self.id, PartStep::Cancel), drop);
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn out_of_turn() -> Error {
    Error::new(Errno::BUSY, "the descriptor is at another step of a round")
}

fn removed() -> Error {
    Error::new(Errno::NOENT, "the file was removed")
}

fn seat(group: &Group) -> Result<Seat> {
    let group = group.clone().checked().map_err(invalid)?;
    Ok(Seat { group: group.name().into(), task: group.task(), tasks: group.tasks() })
}

impl Role {
    fn part(&self) -> Result<MutexGuard<'_, Option<Part>>> {
        self.part.try_lock().ok_or_else(out_of_turn)
    }

    /// Takes a write, if this handle's writes are for parts.
    pub fn gather(&self, bytes: &[u8]) -> Option<Result<()>> {
        self.gathers.load(Relaxed).then(|| match &mut *self.part()? {
            Some(Part { buffer, outcome: None, .. }) if buffer.len() + bytes.len() <= CHUNK => {
                buffer.extend_from_slice(bytes);
                Ok(())
            }
            _ => Err(out_of_turn()),
        })
    }

    /// Waits a little, so that the caller can still be killed, or cancel.
    pub(super) fn await_round(&self, cancel: bool) -> Result<Option<Span>> {
        let mut slot = self.part()?;
        let Some(mut part) = slot.take() else { return Err(out_of_turn()) };
        if cancel {
            part.cancel();
        }
        let outcome = match part.outcome.as_ref().ok_or(Errno::CANCELED)?.recv_timeout(POLL) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Disconnected) => Err(Errno::SHUTDOWN.into()),
            Err(RecvTimeoutError::Timeout) => {
                *slot = Some(part);
                return Ok(None);
            }
        };
        part.engine = None;
        let Outcome::Range { start, end } = outcome? else { unreachable!("see PartStep") };
        Ok(Some(Span { start, end, count: end - start }))
    }
}

impl Fs {
    fn new_part(&self) -> Part {
        let id = self.next_handle.fetch_add(1, Relaxed);
        Part { id, engine: Some(self.engine.clone()), buffer: Vec::new(), outcome: None }
    }

    pub(super) fn begin_part(&self, handle: &Handle) -> Result<()> {
        if handle.access == OFlags::RDONLY {
            return Err(Errno::BADF.into());
        }
        *handle.role.part()? = Some(self.new_part());
        handle.role.gathers.store(true, Relaxed);
        Ok(())
    }

    /// Takes the part out, with all of it staged. After a failure it has a gap, and is dropped.
    fn staged(&self, caller: &Caller, slot: &mut Option<Part>) -> Result<Part> {
        let mut part = slot.take_if(|part| part.outcome.is_none()).ok_or_else(out_of_turn)?;
        if !part.buffer.is_empty() {
            let bytes = std::mem::take(&mut part.buffer).into();
            self.command(caller, Command::Part(part.id, PartStep::Stage(bytes)))?;
        }
        Ok(part)
    }

    pub(super) fn stage_part(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        let mut slot = handle.role.part()?;
        *slot = Some(self.staged(caller, &mut slot)?);
        Ok(())
    }

    pub(super) fn offer_write(
        &self,
        caller: &Caller,
        handle: &Handle,
        group: Group,
    ) -> Result<Option<Span>> {
        let part = self.staged(caller, &mut *handle.role.part()?)?;
        let (key, stream) = handle.stream().ok_or_else(removed)?;
        let (seat, timeout) = (seat(&group)?, group.timeout());
        let pid = caller.identify().pid;
        self.offer_part(handle, part, PartStep::Write { seat, timeout, key, stream, pid })
    }

    pub(super) fn offer_read(
        &self,
        caller: &Caller,
        handle: &Handle,
        group: Group,
        share: Share,
        view: Option<View>,
    ) -> Result<Option<Span>> {
        let want = if let Share::Bytes(want) = share { Some(want) } else { None };
        let (file, main) = self.up_to(caller, handle, u64::MAX)?;
        if want.is_some() {
            self.check_taker(caller, &file, &main)?;
        }
        let step = PartStep::Read {
            seat: seat(&group)?,
            timeout: group.timeout(),
            pointer: self.pointer(&handle.node, &file, &main)?,
            want,
            len: view.map_or(main.len(), |view| view.len_in(main.len())),
        };
        self.offer_part(handle, self.new_part(), step)
    }

    fn offer_part(&self, handle: &Handle, mut part: Part, step: PartStep) -> Result<Option<Span>> {
        let mut slot = handle.role.part()?;
        let (sender, outcome) = sync_channel(1);
        self.engine.submit(Command::Part(part.id, step), move |result| drop(sender.send(result)));
        part.outcome = Some(outcome);
        *slot = Some(part);
        drop(slot);
        handle.role.await_round(false)
    }
}
