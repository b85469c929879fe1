//! Moves a file's shared pointer on behalf of a process, on that process's own request thread.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use plaitfs_client::wire::{MAX_INLINE, Span};
use plaitfs_client::{self as client, Amount};
use plaitfs_engine::pointer::Pointer;
use plaitfs_engine::protocol::{Ask, Command, Purpose};
use plaitfs_engine::{Context, Error, Result, access};
use rustix::io::Errno;

use super::Sharing;
use super::scan::Found;
use super::turns::{Called, Taken, Turn, Wish};
use crate::fs::Caller;
use crate::fs::files::Handle;
use crate::fs::names::{View, ensure_named, run};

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
    ) -> Result<Taken> {
        self.moving(caller, handle, |pointer| {
            self.take_by(caller, handle, Wish { pointer, amount, through })
        })
    }

    fn take_by(&self, caller: &Caller, handle: &Handle, wish: Wish) -> Result<Taken> {
        let store = self.names.store(caller);
        let (since, mut merges, mut failure) = (Instant::now(), 0, None);
        loop {
            let mut turn = match self.turns.wait(wish, || self.waits.go_on(caller, since))? {
                Called::ToTake(turn) => turn,
                Called::Served(taken) => return Ok(taken),
            };
            let (mut span, mut unmerged, mut bytes) = (Span::default(), None, None);
            let mut others = Vec::new();
            let moved = run(async {
                let choose = async |start, era| {
                    others.clear();
                    turn.gather();
                    self.refresh(caller, handle)?;
                    let (file, view) = self.files.current(caller, handle)?;
                    ensure_named(&view)?;
                    let found = self.scan(&file, &view, start, wish.amount, wish.through)?;
                    let tries = if found.ragged { 1 + DISMISSALS } else { u32::from(found.short) };
                    let lags = merges < tries && failure.is_none();
                    unmerged = access::merge_first(&view.listing, true).filter(|_| lags);
                    let end = if unmerged.is_some() { start } else { found.end };
                    bytes = inline(&file, start..end, wish)?;
                    span = Span {
                        start,
                        end,
                        count: found.count,
                        era: bytes.is_none().then_some(era),
                    };
                    if !found.short {
                        turn.excuse();
                        others = self.find_for(&turn, (&file, &view), (end, era), wish.pointer);
                    }
                    Ok(others.last().map_or(end, |(span, _)| span.end))
                };
                let claim = wish.pointer.claim(&store, choose).await?;
                claim.confirm(&store).await.map(drop)
            });
            // An interruption comes only before a move. After any other error, one may have been made.
            if !moved.as_ref().is_err_and(|error| error.errno() == Errno::INTR) {
                others.into_iter().for_each(|taken| turn.serve(moved.clone().map(|()| taken)));
            }
            drop(turn);
            moved?;
            let merge = match unmerged {
                Some(Command::Ask(file, _)) if merges > 0 => Command::Ask(file, DISMISS),
                Some(merge) => merge,
                // A queue whose lines cannot be merged is not empty.
                None => {
                    let failure = failure.filter(|_| span.count == 0);
                    return failure.map_or(Ok((span, bytes.unwrap_or_default())), Err);
                }
            };
            self.appends.seal(caller, &handle.appender);
            failure = self.waits.command(caller, merge).err();
            merges += 1;
        }
    }

    /// What the first of a turn's party would get. It ends before one whose wish is not met in full.
    fn find_for(
        &self,
        turn: &Turn,
        (file, view): (&File, &View),
        (mut at, era): (u64, u32),
        pointer: Pointer,
    ) -> Vec<Taken> {
        let wishes = turn.party.iter().map(|waiter| waiter.wish);
        let find = |wish: Wish| {
            let found = self.scan(file, view, at, wish.amount, wish.through).ok();
            let Found { end, count, .. } =
                found.filter(|it| !it.short && wish.pointer == pointer)?;
            let start = std::mem::replace(&mut at, end);
            let bytes = inline(file, start..end, wish).ok()?;
            let span = Span { start, end, count, era: bytes.is_none().then_some(era) };
            Some((span, bytes.unwrap_or_default()))
        };
        wishes.map_while(find).collect()
    }

    /// A client's copy of a queue that was filled again would be handed out a second time.
    pub fn refresh(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        if self.names.backing().has_stale_attributes() {
            self.names.backing().refresh(self.files.current(caller, handle)?.0)?;
        }
        Ok(())
    }
}

/// None if the client is to read the bytes itself.
fn inline(file: &File, Range { start, end }: Range<u64>, wish: Wish) -> Result<Option<Vec<u8>>> {
    if wish.through.is_some() || end - start > MAX_INLINE as u64 {
        return Ok(None);
    }
    let mut bytes = vec![0; (end - start) as usize];
    file.read_exact_at(&mut bytes, start).context(|| "it was truncated meanwhile")?;
    Ok(Some(bytes))
}

pub fn truncated() -> Error {
    Error::new(Errno::IO, "the file was truncated while it was being read")
}
