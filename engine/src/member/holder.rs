//! A holder's side of an epoch: answers cuts and builders from the journal, and sets aside the records that
//! can no longer join their file.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::pin::pin;
use std::rc::Rc;

use bytes::Bytes;
use futures::future::{Either, OptionFuture, select};
use rustix::io::Errno;

use super::route::Router;
use super::spills;
use super::table::{Member, Members};
use crate::env::Env;
use crate::epoch::{Fetched, Limits, Packer, Standing, Summary, Window, digest};
use crate::error::Hindrance;
use crate::format::frame::Moment;
use crate::format::layout::Name;
use crate::journal::Run;
use crate::peers::Wait;
use crate::settings::MAX_BLOCK;
use crate::store::Op;
use crate::wire::{Cut, Extent, Marked, Notice, Reply};
use crate::{Error, File, FileKey, Result, Stamp, StreamId};

/// A stream that cannot be summed up now is left out, like that of a rank that did not answer. If it has
/// records that are due to the file, this also says what hinders them.
pub async fn answer_cut(router: &Rc<Router>, cut: &Cut) -> (Vec<Summary>, Option<Hindrance>) {
    let Router { env, members, .. } = &**router;
    let (mut summaries, mut withheld) = (Vec::new(), None);
    for marked in &cut.streams {
        match sum_up(router, cut, marked).await.inspect_err(|error| env.report.error(error)) {
            Ok(Some(summary)) => summaries.push(summary),
            left_out => {
                let member = members.live(cut.file, marked.stream);
                let cause = member.and_then(|it| hindrance(env, &it, marked, left_out.is_err()));
                withheld = withheld.max(cause);
            }
        }
    }
    (summaries, withheld)
}

/// None if all of the stream's records are from before a truncation.
fn hindrance(env: &Env, member: &Member, marked: &Marked, failed: bool) -> Option<Hindrance> {
    let (now, state) = (env.runtime.now(), member.state.get());
    let end = env.journal.backlog(marked.stream)?.end;
    let has_later = marked.stream.rank == env.me && end > state.void_to.max(marked.mark);
    let hangs = env.runtime.overdue(now) > env.settings.deadline;
    let failing = failed || hangs || state.benched_until > Some(now);
    let hindrance = if failing { Hindrance::Failing } else { Hindrance::Slow };
    (marked.voided.is_none() || has_later).then_some(hindrance)
}

/// Gives None, and lets `work` go on by itself, before the owner could take this rank for sick and stop
/// listening to it.
async fn promptly<T: 'static>(
    router: &Rc<Router>,
    member: &Rc<Member>,
    work: impl AsyncFnOnce(&Env, &Members, &Member) -> Result<T> + 'static,
) -> Result<Option<T>> {
    let (env, owned, member) = (router.env.clone(), router.clone(), member.clone());
    let work = Box::pin(async move {
        let _alone = member.saving.acquire(1).await;
        work(&owned.env, &owned.members, &member).await
    });
    match select(work, pin!(router.env.runtime.sleep(env.settings.deadline / 16))).await {
        Either::Left((done, _)) => done.map(Some),
        Either::Right(((), work)) => {
            router
                .env
                .runtime
                .spawn(async move { _ = work.await.inspect_err(|it| env.report.error(it)) });
            Ok(None)
        }
    }
}

async fn sum_up(
    router: &Rc<Router>,
    &Cut { file, until, terms, .. }: &Cut,
    &Marked { stream, mark, missed, voided }: &Marked,
) -> Result<Option<Summary>> {
    let Router { env, members, .. } = &**router;
    let closed = Summary { stream, from: mark, ..Summary::default() };
    let Some(member) = members.live(file, stream) else {
        return Ok(Some(closed));
    };
    member.state.with(|state| (state.cuts, state.crowded) = (state.cuts + 1, terms.crowd));
    if terms.hurry && env.journal.retire(stream) {
        member.changed.raise();
        return Ok(Some(closed));
    }
    let from = match voided {
        Some(_) if member.saving.is_taken() => return Ok(None),
        Some(moment) => {
            let work = async move |env: &_, members: &_, member: &_| {
                void(env, members, member, mark, moment).await
            };
            let Some(from) = promptly(router, &member, work).await? else { return Ok(None) };
            from
        }
        None => mark,
    };
    // Held bytes are stamped with this, and later records can have no earlier stamp.
    let until = if terms.seal_held { until.min(env.runtime.now()) } else { until };
    let Some(to) = env.journal.cut(stream, mark, until, terms.seal_held) else {
        return Ok(Some(closed));
    };
    terms
        .edit
        .inspect(|(start, end)| env.journal.note_edit(stream, env.runtime.now(), *start..*end));
    let placed = terms.stretch && env.journal.stretch(stream, from, env.runtime.now());
    let (in_use, date) =
        env.journal.backlog(stream).map_or((false, None), |it| (it.in_use, it.date));
    let standing = if in_use { Standing::Open } else { Standing::Idle };
    let Some(Limits { bytes, records }) = terms.limits else {
        return Ok(Some(Summary { standing, from: from.max(to), ..closed }));
    };
    // A share that cannot be built would hold up every other stream.
    let spilled = bytes > 0 && !env.journal.spills(stream, from, to).is_empty();
    if spilled {
        let (now, state) = (env.runtime.now(), member.state.get());
        if env.runtime.overdue(now) > env.settings.deadline / 8 || state.benched_until > Some(now) {
            return Ok(None);
        }
        let work = async move |env: &_, members: &_, member: &Member| {
            let whole = spills::check(env, members, member, from.max(state.checked_to)..to).await?;
            member.state.with(|state| state.checked_to = if whole { to } else { 0 });
            Ok(whole)
        };
        match promptly(router, &member, work).await? {
            Some(true) => {}
            found => return Ok(found.map(|_| closed)),
        }
    }
    let mut digests = Vec::new();
    let sum = |record| digest(&mut digests, record, terms.grain);
    let Run { from, len, more } = env.journal.describe(stream, from..to, (records, bytes), sum);
    if missed && len > 0 {
        env.journal.note_late(stream);
    }
    let inline = !spilled && (1..=terms.inline).contains(&len);
    let fetched = inline.then(|| pack(env, &member, from, len, len));
    let fetched = OptionFuture::from(fetched).await.transpose()?;
    Ok(Some(Summary { stream, standing, from, digests, more, fetched, date, placed }))
}

/// How far each of the streams reaches, of those that have not ended.
pub fn extents(env: &Env, members: &Members, file: File, streams: &[Marked]) -> Vec<Extent> {
    let extent = |&Marked { stream, mark, voided, .. }: &Marked| {
        let (member, backlog) = (members.live(file, stream)?, env.journal.backlog(stream)?);
        // A recovered stream may have gaps, and drafts that the first cut seals.
        let is_plain = stream.rank == env.me && voided.is_none() && !member.state.get().voided;
        let end = Some(backlog.end.max(mark)).filter(|end| is_plain && *end < u64::MAX);
        Some(Extent {
            stream,
            end,
            stamp: backlog.stamp,
            date: backlog.date,
            epoch: member.epoch(),
        })
    };
    streams.iter().filter_map(extent).collect()
}

fn gone() -> Error {
    Error::new(Errno::AGAIN, "the records were merged meanwhile")
}

pub async fn fetch(router: &Router, key: FileKey, window: Window, most: u64) -> Result<Reply> {
    let Router { env, members, .. } = router;
    let Window { stream, from, to, after, until } = window;
    let member = members.get(key, stream).ok_or_else(gone)?;
    let position = |time| Some(env.journal.cut(stream, from, time, false)?.min(to).max(from));
    let from = after.map_or(Some(from), position).ok_or_else(gone)?;
    let len = position(until).ok_or_else(gone)?.saturating_sub(from);
    pack(env, &member, from, len, most).await.map(Reply::Fetched)
}

/// The records that make `len` bytes from a position on, with those bytes if they are at `most` so many.
async fn pack(env: &Env, member: &Member, from: u64, len: u64, most: u64) -> Result<Fetched> {
    let (info, mut packer) = (&member.info, Packer::default());
    let push = |record| packer.push(record);
    if env.journal.describe(info.id, from..from + len, (u64::MAX, u64::MAX), push).len != len {
        return Err(gone());
    }
    let bytes = spills::read(env, member, from, if len <= most { len } else { 0 }).await?;
    let once = env.settings.rules.write_once(Path::new(OsStr::from_bytes(&info.path)));
    Ok(Fetched { host: info.host.name.clone(), from, once, records: packer.finish(), bytes })
}

pub async fn read(
    router: &Router,
    (key, stream): (FileKey, StreamId),
    from: u64,
    len: u64,
) -> Result<Bytes> {
    if len > MAX_BLOCK {
        return Err(Error::new(Errno::PROTO, "a rank asked for more than a block"));
    }
    let member = router.members.get(key, stream).ok_or_else(gone)?;
    spills::read(&router.env, &member, from, len).await
}

pub fn take_unwritten(env: &Env, Notice { file, streams, .. }: &Notice) {
    for &Marked { stream, mark, .. } in streams.iter().filter(|it| it.stream.rank == env.me) {
        let len = env.journal.backlog(stream).map_or(0, |it| mark.saturating_sub(it.merged));
        if len > 0 {
            let what = env.report.name_of(file.key) + " was truncated from outside during a merge";
            let message = format!("{what}; {len} bytes are in .plait/lost+found");
            env.journal.losses.note(file.key, len, message);
        }
    }
}

/// Saves the records from before a truncation that this rank missed, and gives the position after them.
async fn void(
    env: &Env,
    members: &Members,
    member: &Member,
    mark: u64,
    moment: Moment,
) -> Result<u64> {
    let stream = member.info.id;
    if let Some((_, saved)) = member.state.get().saved.filter(|(of, _)| *of == moment) {
        return Ok(saved.max(mark));
    }
    // If the moment cannot be placed on this clock, any record so far may be older than it.
    let heard = env.runtime.now();
    let until = if stream.rank != env.me {
        Stamp::MAX
    } else {
        let clock = env.peers.calibrate(moment.clock, Wait::Full).await;
        clock.map_or(heard, |clock| clock.skew().to_ours(moment.stamp))
    };
    let to = env.journal.cut(stream, mark, until, false).unwrap_or(mark).max(mark);
    member.state.with(|state| state.void_to = to);
    spills::check(env, members, member, mark..to).await?;
    save(env, member, mark..to, "was truncated").await?;
    member.state.with(|state| state.saved = Some((moment, to)));
    Ok(to)
}

/// Empties a stream that its file no longer has.
pub(super) async fn set_aside(router: &Router, member: &Member, discard: bool) -> Result<()> {
    let Router { env, members, .. } = router;
    let _alone = member.saving.acquire(1).await;
    if !discard {
        spills::check(env, members, member, 0..u64::MAX).await?;
        save(env, member, 0..u64::MAX, "was removed, or its state or journal is damaged,").await?;
    }
    env.journal.release(member.info.id, u64::MAX);
    Ok(())
}

/// Copies records to `lost+found`. Doing it again writes the same bytes to the same names.
async fn save(env: &Env, member: &Member, span: Range<u64>, what_happened: &str) -> Result<()> {
    let info = &member.info;
    for span in env.journal.spans(info.id, span.start, span.end) {
        let detail = format_args!("{:.16}.{}.{}", info.id.rank, info.id.serial, span.start);
        let (name, len) = (Name::lost(&info.path, detail), span.end - span.start);
        for at in span.clone().step_by(MAX_BLOCK as usize) {
            let len = MAX_BLOCK.min(span.end - at);
            let _memory = env.stage.buffers.acquire(len).await;
            let bytes = spills::read(env, member, at, len).await?;
            env.disk.run(Op::create(name.clone(), at - span.start, bytes)).await?;
        }
        env.disk.run(Op::SyncName(name.clone())).await?;
        let message = env.report.set_aside(&info.path, what_happened, &name, len);
        if info.id.rank == env.me {
            env.journal.losses.note(info.key, len, message);
        }
    }
    Ok(())
}
