//! A handle's part in an ordered round.
//!
//! The kernel locks a file during each write to it, so a write only fills the part's buffer. The waiting
//! is done in calls that take no lock, and appends go on meanwhile.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use plaitfs::cli::invalid;
use plaitfs_client::wire::{CHUNK, Span};
use plaitfs_client::{Group, Share, View};
use plaitfs_engine::backing::group::Audience;
use plaitfs_engine::protocol::{Command, MAX_BLOCK, Outcome, PartStep, Seat, Want};
use plaitfs_engine::{Error, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Sharing, State, state};
use crate::driver::Engine;
use crate::fs::Caller;
use crate::fs::files::Handle;
use crate::fs::names::{ensure_named, removed};
use crate::fs::waits::POLL;

const _: () = assert!(CHUNK as u64 <= MAX_BLOCK);

/// For each user id, on one rank.
const MAX_PARTS: usize = 1024;

/// Each part of a user has a clone of the user's token.
#[derive(Default)]
pub struct Users(Mutex<HashMap<u32, Arc<()>>>);

impl Users {
    fn admit(&self, uid: u32) -> Result<Arc<()>> {
        let mut tokens = self.0.lock();
        let token = tokens.entry(uid).or_default();
        if Arc::strong_count(token) > MAX_PARTS {
            return Err(Error::new(
                Errno::BUSY,
                format!("this user has {MAX_PARTS} parts under way on this rank"),
            ));
        }
        Ok(token.clone())
    }
}

/// Dropping it withdraws it, as when its process is killed.
pub struct Part {
    id: u64,
    /// None once the round is over.
    engine: Option<Engine>,
    buffer: Vec<u8>,
    /// Present once it has been offered.
    outcome: Option<Receiver<Result<Outcome>>>,
    /// Of a read from the pointer.
    era: Option<u32>,
    _user: Arc<()>,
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

/// Takes a part out, with the bytes that it has yet to stage.
fn take_unoffered(slot: &mut Option<Part>) -> Result<(Part, Bytes)> {
    let mut part = slot.take_if(|part| part.outcome.is_none()).ok_or_else(out_of_turn)?;
    let bytes = std::mem::take(&mut part.buffer).into();
    Ok((part, bytes))
}

/// On a site-wide mount, each user has groups of their own.
fn seat(caller: &Caller, group: &Group) -> Result<Seat> {
    let group = group.clone().checked().map_err(invalid)?;
    Ok(Seat {
        group: format!("{}/{}", caller.uid, group.name()),
        task: group.task(),
        tasks: group.tasks(),
    })
}

impl State {
    fn part(&self) -> Result<MutexGuard<'_, Option<Part>>> {
        self.part.try_lock().ok_or_else(out_of_turn)
    }

    /// Waits a little, so that the caller can still be killed, or cancel.
    pub fn await_round(&self, cancel: bool) -> Result<Option<Span>> {
        let mut slot = self.part()?;
        let Some(mut part) = slot.take() else { return Err(out_of_turn()) };
        if cancel {
            part.cancel();
        }
        let outcome = match part.outcome.as_ref().ok_or(Errno::CANCELED)?.recv_timeout(POLL) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Disconnected) => Err(Error::new(
                Errno::INPROGRESS,
                "the rank has stopped, so the round may or may not have happened",
            )),
            Err(RecvTimeoutError::Timeout) => {
                *slot = Some(part);
                return Ok(None);
            }
        };
        part.engine = None;
        let Outcome::Range { start, end } = outcome? else { unreachable!("see PartStep") };
        Ok(Some(Span { start, end, count: end - start, era: part.era }))
    }
}

impl Sharing {
    /// Takes a write, if this handle's writes are for parts.
    pub fn fill_part(&self, handle: &Handle, bytes: &[u8]) -> Option<Result<()>> {
        state(handle).fills_parts.load(Relaxed).then(|| match &mut *state(handle).part()? {
            Some(Part { buffer, outcome: None, .. }) if buffer.len() + bytes.len() <= CHUNK => {
                buffer.extend_from_slice(bytes);
                Ok(())
            }
            _ => Err(out_of_turn()),
        })
    }

    fn new_part(&self, caller: &Caller) -> Result<Part> {
        let (id, engine) = (self.names.new_id(), Some(self.waits.engine().clone()));
        let _user = self.users.admit(caller.uid)?;
        Ok(Part { id, engine, buffer: Vec::new(), outcome: None, era: None, _user })
    }

    /// With `lens`, the bytes are to be the parts of several rounds.
    pub(super) fn begin_part(
        &self,
        caller: &Caller,
        handle: &Handle,
        lens: Option<Vec<u32>>,
    ) -> Result<()> {
        if handle.access == OFlags::RDONLY {
            return Err(Errno::BADF.into());
        }
        // Parts are staged where a group can read them, and only a file that it may write has a stream.
        if self.names.backing().audience() != Audience::User && handle.appender.stream().is_none() {
            return Err(Errno::ACCESS.into());
        }
        let (mut slot, part) = (state(handle).part()?, self.new_part(caller)?);
        *slot = None;
        if let Some(lens) = lens {
            self.waits.command(caller, Command::Part(part.id, PartStep::Divide(lens)))?;
        }
        *slot = Some(part);
        state(handle).fills_parts.store(true, Relaxed);
        Ok(())
    }

    /// After a failure the part has a gap, and is dropped.
    pub(super) fn stage_part(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        let mut slot = state(handle).part()?;
        let (part, bytes) = take_unoffered(&mut slot)?;
        self.waits.command(caller, Command::Part(part.id, PartStep::Stage(bytes)))?;
        *slot = Some(part);
        Ok(())
    }

    pub(super) fn offer_write(
        &self,
        caller: &Caller,
        handle: &Handle,
        group: Group,
    ) -> Result<Option<Span>> {
        let (part, rest) = take_unoffered(&mut *state(handle).part()?)?;
        let (key, stream) = handle.appender.stream().ok_or_else(removed)?;
        let (seat, timeout) = (seat(caller, &group)?, group.timeout());
        if caller.uid != 0 {
            self.names.drop_privileges(&handle.node)?;
        }
        let writer = caller.identify();
        self.offer_part(handle, part, PartStep::Write { rest, seat, timeout, key, stream, writer })
    }

    pub(super) fn offer_read(
        &self,
        caller: &Caller,
        handle: &Handle,
        group: Group,
        share: Share,
        view: Option<View>,
    ) -> Result<Option<Span>> {
        let (mut part, mut want) = (self.new_part(caller)?, None);
        if let Share::Bytes(bytes) = share {
            want = Some(Want { bytes, era: *part.era.insert(self.era_for_share(caller, handle)?) });
        }
        self.refresh(caller, handle)?;
        let (file, main, merged) = self.files.up_to(caller, handle, u64::MAX)?;
        merged?;
        ensure_named(&main)?;
        let step = PartStep::Read {
            seat: seat(caller, &group)?,
            timeout: group.timeout(),
            pointer: self.names.pointer(&file, &main)?,
            want,
            len: view.map_or(main.len(), |view| view.len_in(main.len())),
        };
        self.offer_part(handle, part, step)
    }

    fn offer_part(&self, handle: &Handle, mut part: Part, step: PartStep) -> Result<Option<Span>> {
        let mut slot = state(handle).part()?;
        part.outcome =
            Some(self.waits.engine().ask(Command::Part(part.id, step), |outcome| outcome));
        *slot = Some(part);
        drop(slot);
        state(handle).await_round(false)
    }
}
