//! Moves a file's shared pointer on behalf of a process, on that process's own request thread.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use plaitfs_client::wire::{MAX_INLINE, Span};
use plaitfs_client::{self as client, Amount};
use plaitfs_engine::pointer::Pointer;
use plaitfs_engine::protocol::{Ask, Command, Purpose};
use plaitfs_engine::{Context, Error, Result, access};
use rustix::io::Errno;

use super::{Sharing, TURNS};
use crate::fs::Caller;
use crate::fs::files::Handle;
use crate::fs::names::{ensure_named, run};
use crate::fs::waits::POLL;

const DISMISS: Ask = Ask::Barrier(Purpose::Dismiss);

/// How often ranks that have closed a file are asked to leave it, so that its last line can be taken.
const DISMISSALS: u32 = 3;

impl Sharing {
    /// Gives `step` the pointer of a file, for it to make or move.
    fn moving<T>(
        &self,
        caller: &Caller,
        handle: &Handle,
        step: impl FnOnce(Pointer) -> Result<T>,
    ) -> Result<T> {
        let (file, view) = self.files.current(caller, handle)?;
        let outcome = step(self.names.movable_pointer(caller, &file, &view)?)?;
        // What has been taken must be given out, whatever becomes of this.
        let _ = self.names.label_pointer(caller, &file, &view);
        Ok(outcome)
    }

    pub fn position(&self, caller: &Caller, handle: &Handle) -> Result<u64> {
        let (file, view) = self.files.current(caller, handle)?;
        run(self.names.pointer(&file, &view)?.offset(&self.names.store(caller)))
    }

    pub(super) fn seek_pointer(&self, caller: &Caller, handle: &Handle, offset: u64) -> Result<()> {
        self.moving(caller, handle, |pointer| run(pointer.seek(&self.names.store(caller), offset)))
    }

    pub(super) fn era_for_share(&self, caller: &Caller, handle: &Handle) -> Result<u32> {
        self.moving(caller, handle, |pointer| run(pointer.establish(&self.names.store(caller))))
    }

    pub(super) fn check_era(&self, caller: &Caller, handle: &Handle, era: u32) -> Result<()> {
        let (file, view) = self.files.current(caller, handle)?;
        match run(self.names.pointer(&file, &view)?.era(&self.names.store(caller)))? {
            Some(now) if now != era => Err(truncated()),
            _ => Ok(()),
        }
    }

    /// The bytes of a small take come with it. They are read before the pointer moves, so a truncation
    /// that follows cannot spoil them.
    pub(super) fn take_next(
        &self,
        caller: &Caller,
        handle: &Handle,
        amount: Amount,
        through: Option<client::View>,
    ) -> Result<(Span, Vec<u8>)> {
        self.moving(caller, handle, |pointer| {
            self.take_by(caller, (handle, pointer), amount, through)
        })
    }

    fn take_by(
        &self,
        caller: &Caller,
        (handle, pointer): (&Handle, Pointer),
        amount: Amount,
        through: Option<client::View>,
    ) -> Result<(Span, Vec<u8>)> {
        let store = self.names.store(caller);
        let (since, mut merges, mut failure) = (Instant::now(), 0, None);
        loop {
            let turn = loop {
                match self.turns[pointer.key.0 as usize % TURNS].try_lock_for(POLL) {
                    Some(turn) => break turn,
                    None => self.waits.go_on(caller, since)?,
                }
            };
            let (mut count, mut unmerged, mut bytes) = (0, None, None);
            let claim = run(pointer.claim(&store, async |start, _| {
                self.refresh(caller, handle)?;
                let (file, view) = self.files.current(caller, handle)?;
                ensure_named(&view)?;
                let found = self.scan(&file, &view, start, amount, through)?;
                let tries = if found.ragged { 1 + DISMISSALS } else { u32::from(found.short) };
                let lags = merges < tries && failure.is_none();
                unmerged = access::merge_first(&view.listing, true).filter(|_| lags);
                let end = if unmerged.is_some() { start } else { found.end };
                (count, bytes) = (found.count, None);
                if through.is_none() && end - start <= MAX_INLINE as u64 {
                    let bytes = bytes.insert(vec![0; (end - start) as usize]);
                    file.read_exact_at(bytes, start).context(|| "it was truncated meanwhile")?;
                }
                Ok(end)
            }))?;
            drop(turn);
            let era = bytes.is_none().then_some(claim.era);
            let Range { start, end } = run(claim.confirm(&store))?;
            let merge = match unmerged {
                Some(Command::Ask(file, _)) if merges > 0 => Command::Ask(file, DISMISS),
                Some(merge) => merge,
                // A queue whose lines cannot be merged is not empty.
                None => {
                    let taken = (Span { start, end, count, era }, bytes.unwrap_or_default());
                    return failure.filter(|_| count == 0).map_or(Ok(taken), Err);
                }
            };
            self.appends.seal(caller, &handle.appender);
            failure = self.waits.command(caller, merge).err();
            merges += 1;
        }
    }

    /// A client's copy of a queue that was filled again would be handed out a second time.
    pub fn refresh(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        if self.names.backing().has_stale_attributes() {
            self.names.backing().refresh(self.files.current(caller, handle)?.0)?;
        }
        Ok(())
    }
}

pub fn truncated() -> Error {
    Error::new(Errno::IO, "the file was truncated while it was being read")
}
