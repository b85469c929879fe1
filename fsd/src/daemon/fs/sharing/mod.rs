//! The shared-pointer family, as programs reach it: by `ioctl`, and through `.plait/take`.

mod collective;
mod parts;
mod queues;
mod scan;
mod takes;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use plaitfs::cli::invalid;
use plaitfs_client::wire::{self, Answer, Call, Span};
use plaitfs_engine::{RankId, Result};
use rustix::io::Errno;

pub use self::queues::Mirrors;
use super::handles::Handle;
use super::{Caller, Fs};

/// Takers on one rank would only spoil each other's moves, so they take turns, by inode number.
const TURNS: usize = 32;

pub struct Sharing {
    rank: RankId,
    turns: [Mutex<()>; TURNS],
    history: scan::LastHistory,
    users: parts::Users,
}

/// What these calls have made of one handle.
#[derive(Default)]
pub struct Role {
    pub collective: AtomicBool,
    /// The file is known to be in no inner backing.
    innermost: AtomicBool,
    /// Its writes go into `part`, and fail if there is none.
    gathers: AtomicBool,
    part: Mutex<Option<parts::Part>>,
    /// Set if the file was opened under `.plait/take`.
    line: std::sync::OnceLock<Mutex<queues::Line>>,
}

impl Sharing {
    pub fn new(rank: RankId) -> Self {
        Self {
            rank,
            turns: Default::default(),
            history: Default::default(),
            users: Default::default(),
        }
    }
}

impl Fs {
    /// Answers the client library.
    pub fn share(&self, caller: &Caller, handle: u64, call: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut answered =
            || self.answer(caller, &*self.handle(handle)?, wire::decode(call)?, &mut bytes);
        let answer = match answered() {
            Ok(span) => span.map_or(Answer::Pending, Answer::Done),
            Err(error) => Answer::failed(error.errno(), &error.to_string()),
        };
        [wire::encode(&answer), bytes].concat()
    }

    fn answer(
        &self,
        caller: &Caller,
        handle: &Handle,
        call: Call,
        bytes: &mut Vec<u8>,
    ) -> Result<Option<Span>> {
        let reads = matches!(
            call,
            Call::Take { .. } | Call::Check(_) | Call::Position | Call::Seek(_) | Call::Read { .. }
        );
        if reads && !handle.reads() {
            return Err(Errno::BADF.into());
        }
        if handle.role.line.get().is_some() {
            return Err(invalid("name the file itself, not its path under .plait/take"));
        }
        if reads {
            self.ensure_own_pointer(caller, handle)?;
        }
        let mut span = Span::default();
        match call {
            Call::Take { amount, view } => {
                (span, *bytes) = self.take_next(caller, handle, amount, view)?
            }
            Call::Check(era) => self.check_era(caller, handle, era)?,
            Call::Position => span.start = self.position(caller, handle)?,
            Call::Seek(offset) => self.seek_pointer(caller, handle, offset)?,
            Call::Seal => {
                self.call_has_returned(caller, &handle.node);
                self.seal(handle);
            }
            Call::Collect => handle.role.collective.store(true, Relaxed),
            Call::Begin => self.begin_part(caller, handle)?,
            Call::Stage => self.stage_part(caller, handle)?,
            Call::Write(group) => return self.offer_write(caller, handle, group),
            Call::Read { group, share, view } => {
                return self.offer_read(caller, handle, group, share, view);
            }
            Call::Wait => return handle.role.await_round(false),
            Call::Cancel => return handle.role.await_round(true),
        }
        Ok(Some(span))
    }

    /// An inner backing would have a second pointer, and give every line out again.
    fn ensure_own_pointer(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        if !handle.role.innermost.load(Relaxed) {
            self.ensure_innermost(&handle.node, &self.current(caller, handle)?.1)?;
            handle.role.innermost.store(true, Relaxed);
        }
        Ok(())
    }

    /// Called every second or so.
    pub fn drop_idle_history(&self) {
        self.sharing.history.drop_if_idle();
    }
}
