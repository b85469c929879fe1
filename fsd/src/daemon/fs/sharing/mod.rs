//! The shared-pointer family, as programs reach it: by `ioctl`, and through `.plait/take`.

mod parts;
mod queues;
mod scan;
mod takes;
mod turns;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use plaitfs::cli::invalid;
use plaitfs_client::wire::{self, Answer, Call, Span};
use plaitfs_engine::Result;
use rustix::io::Errno;

use crate::fs::Caller;
use crate::fs::appends::Appends;
use crate::fs::files::{Files, Handle};
use crate::fs::names::Names;
use crate::fs::waits::Waits;

pub struct Sharing {
    names: Arc<Names>,
    files: Arc<Files>,
    appends: Arc<Appends>,
    waits: Arc<Waits>,
    turns: turns::Turns,
    history: scan::LastHistory,
    users: parts::Users,
}

/// What these calls have made of one handle.
#[derive(Default)]
struct State {
    /// The file is known to be in no inner backing.
    innermost: AtomicBool,
    /// Its writes go into `part`, and fail if there is none.
    fills_parts: AtomicBool,
    part: Mutex<Option<parts::Part>>,
    /// Set if the file was opened under `.plait/take`.
    line: OnceLock<Mutex<queues::Line>>,
}

fn state(handle: &Handle) -> &State {
    handle.slots.get()
}

impl Sharing {
    pub fn new(
        names: Arc<Names>,
        files: Arc<Files>,
        appends: Arc<Appends>,
        waits: Arc<Waits>,
    ) -> Self {
        let (turns, history, users) = Default::default();
        Self { names, files, appends, waits, turns, history, users }
    }

    /// Answers the client library.
    pub fn call(&self, caller: &Caller, handle: u64, call: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let rest = call.get(wire::LEN..).unwrap_or_default();
        let mut answered = || {
            self.answer(
                caller,
                &*self.files.handle(handle)?,
                (wire::decode(call)?, rest),
                &mut bytes,
            )
        };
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
        (call, rest): (Call, &[u8]),
        bytes: &mut Vec<u8>,
    ) -> Result<Option<Span>> {
        let reads = matches!(
            call,
            Call::Take { .. } | Call::Check(_) | Call::Position | Call::Seek(_) | Call::Read { .. }
        );
        if reads && !handle.reads() {
            return Err(Errno::BADF.into());
        }
        if state(handle).line.get().is_some() {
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
            Call::Seal => _ = self.appends.seal(caller, &handle.appender),
            Call::Collect => handle.read_collectively(),
            Call::Begin => self.begin_part(caller, handle, None)?,
            Call::BeginRun(count) => {
                self.begin_part(caller, handle, Some(wire::run_lengths(rest, count)))?
            }
            Call::Stage => self.stage_part(caller, handle)?,
            Call::Write(group) => return self.offer_write(caller, handle, group),
            Call::Read { group, share, view } => {
                return self.offer_read(caller, handle, group, share, view);
            }
            // A task's appends are ordered by asking for the size.
            Call::Task(_) if self.files.has_lazy_size(&handle.node) => {
                return Err(invalid("the file's size is lazy"));
            }
            Call::Task(task) => self.appends.serve_task(caller, &handle.appender, task),
            Call::Rows(_) if handle.access == rustix::fs::OFlags::RDONLY => {
                return Err(Errno::BADF.into());
            }
            Call::Rows(rows) => {
                self.appends.append_rows(caller, &handle.appender, (&rows, rest))?
            }
            Call::Late => span.count = self.appends.late_since_task(&handle.appender),
            Call::Wait => return state(handle).await_round(false),
            Call::Cancel => return state(handle).await_round(true),
        }
        Ok(Some(span))
    }

    /// An inner backing would have a second pointer, and give every line out again.
    fn ensure_own_pointer(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        if !state(handle).innermost.load(Relaxed) {
            self.names.ensure_innermost(&self.files.current(caller, handle)?.1)?;
            state(handle).innermost.store(true, Relaxed);
        }
        Ok(())
    }

    /// Called every second or so.
    pub fn drop_idle_history(&self) {
        self.history.drop_if_idle();
    }
}
