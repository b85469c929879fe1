//! Writes, reads and removes spills. `journal/spill.rs` says what they are.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::table::{Member, Members};
use crate::env::Env;
use crate::format::layout::Name;
use crate::journal::Spill;
use crate::report::Incident;
use crate::runtime::{Semaphore, Signal, backoff};
use crate::store::{Known, Op};
use crate::{Error, Result};

/// Failures in a row, about 3 s of them, after which writers that wait for room get the error.
const QUIET_FAILURES: u32 = 6;

/// A rank has one, so that a spill is never written and removed at once.
pub struct Spiller {
    env: Rc<Env>,
    /// The journal may have work for it.
    pub due: Signal,
    busy: Semaphore,
}

impl Spiller {
    pub fn new(env: Rc<Env>) -> Rc<Self> {
        Rc::new(Self { env, due: Signal::default(), busy: Semaphore::default() })
    }

    pub async fn run(self: Rc<Self>) {
        let (Env { journal, runtime, report, .. }, mut failures) = (&*self.env, 0);
        loop {
            match self.step().await {
                Ok(worked) => {
                    if std::mem::take(&mut failures) > 0 {
                        journal.set_spill_error(None);
                    }
                    if !worked {
                        self.due.wait().await;
                    }
                }
                Err(error) => {
                    failures += 1;
                    report.error(&error);
                    journal.set_spill_error((failures > QUIET_FAILURES).then_some(error));
                    runtime.sleep(backoff(failures)).await;
                }
            }
        }
    }

    /// Says whether it had anything to do. A spill that cannot be removed is left to `plait gc`.
    pub async fn step(&self) -> Result<bool> {
        let Env { journal, runtime, disk, settings, report, .. } = &*self.env;
        let (_alone, spent) = (self.busy.acquire(1).await, journal.take_spent_spills());
        for name in &spent {
            disk.store().unlink(name).await.unwrap_or_else(|error| report.error(&error));
        }
        let Some(transfer) = journal.next_transfer(settings.block, || runtime.random()) else {
            return Ok(!spent.is_empty());
        };
        let grown = self.extend(transfer.spill, transfer.bytes.into()).await;
        journal.end_transfer(transfer.origin, transfer.spill, grown).map(|()| true)
    }

    async fn extend(&self, mut spill: Spill, bytes: Bytes) -> Result<Spill> {
        let (name, create) = (spill.name(), spill.len == 0);
        let mut crc = crc32fast::Hasher::new_with_initial(spill.crc);
        crc.update(&bytes);
        let (len, extents) = (bytes.len() as u64, vec![(spill.len, bytes)]);
        self.env.disk.run(Op::Write { name: name.clone(), create, extents }).await?;
        if create {
            self.env.disk.run(Op::SyncName(name)).await?;
        }
        (spill.len, spill.crc) = (spill.len + len, crc.finalize());
        Ok(spill)
    }
}

/// Bytes of a stream, from the journal and its spills.
pub async fn read(env: &Env, member: &Member, from: u64, len: u64) -> Result<Bytes> {
    let (stream, end) = (member.info.id, from.saturating_add(len));
    let (mut at, mut pieces) = (from, Vec::<Bytes>::new());
    for (start, spill) in env.journal.spills(stream, from, end).into_iter().filter(|_| len > 0) {
        pieces.push(env.journal.read(stream, at, start.saturating_sub(at) as usize)?.into());
        let range = at.max(start) - start..(end - start).min(spill.len);
        at = start + range.end;
        let bench = |_: &Error| {
            let until = env.runtime.now() + env.settings.deadline;
            member.state.with(|state| (state.benched_until, state.checked_to) = (Some(until), 0))
        };
        pieces.push(read_spill(env, &spill.name(), range).await.inspect_err(bench)?);
    }
    pieces.push(env.journal.read(stream, at, (end - at) as usize)?.into());
    pieces.retain(|piece| !piece.is_empty());
    Ok(if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() })
}

async fn read_spill(env: &Env, name: &Name, Range { start, end }: Range<u64>) -> Result<Bytes> {
    let len = (end - start) as usize;
    match env.disk.store().read(name, start, len).await? {
        Known::Yes(bytes) if bytes.len() == len => Ok(bytes),
        // Not damage, which an owner would take for the file's.
        _ => Err(Error::new(rustix::io::Errno::IO, format!("{name} was removed or cut short"))),
    }
}

/// Says whether the spills within a span are whole. If not, the stream is parted from its file, and what
/// is left of it goes to `lost+found`.
pub async fn check(
    env: &Env,
    members: &Members,
    member: &Member,
    span: Range<u64>,
) -> Result<bool> {
    let (info, mut whole) = (&member.info, true);
    for (position, spill) in env.journal.spills(info.id, span.start, span.end) {
        let name = spill.name();
        let found = env.disk.store().stat(&name).await?.found();
        let is_due = || !env.journal.spills(info.id, position, position + 1).is_empty();
        if found.is_some_and(|stat| stat.size >= spill.len) || !is_due() {
            continue;
        }
        let (path, len) = (String::from_utf8_lossy(&info.path), spill.len);
        let message = format!("{len} bytes for {path:?} are lost: {name} was removed or cut short");
        env.report.note(Incident::SetAside, &message);
        env.journal.losses.note(info.key, len, message);
        members.lose(member, false);
        env.journal.drop_spill(info.id, position);
        whole = false;
    }
    Ok(whole)
}
