//! When a stream is merged, and when it leaves its file.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{Either, select};
use futures::{StreamExt, stream};
use rustix::io::Errno;

use super::holder::set_aside;
use super::route::Router;
use super::table::{Member, State, Status};
use crate::env::Env;
use crate::report::Incident;
use crate::runtime::backoff;
use crate::wire::{Ask, Purpose};
use crate::{Error, Result, Stamp};

/// How often to look whether a `write` that the kernel split has returned.
const CALL_POLL: Duration = Duration::from_millis(5);
/// Epochs in a row that may leave a stream out before a sync gives up.
const MAX_FRUITLESS: u32 = 20;
/// Streams that one sync merges at once. More would only wait for their turn, in memory.
const MAX_SYNCING: usize = 512;

/// Takes the next step towards merging a stream, and tells writers to a full journal how it went.
async fn step(router: &Router, member: &Member, ask: Ask) -> Result<()> {
    let (env, stream) = (&router.env, member.info.id);
    let outcome = match member.status() {
        Status::Joining => router.ask(member.file(), Ask::Join(stream)).await.map(|joined| {
            if !joined {
                router.members.lose(member, false);
            } else if stream.rank != env.me {
                let (name, rank) = (env.report.name_of(member.info.key), stream.rank);
                env.report.note(
                    Incident::Recovery,
                    format!("merging what the dead rank {rank:?} left for {name}"),
                );
            }
        }),
        Status::Joined(_) => router.ask(member.file(), ask).await.map(drop),
        Status::Gone { discard } => Box::pin(set_aside(router, member, discard)).await,
    };
    env.journal.set_error(stream, outcome.clone().err());
    outcome.inspect_err(|error| env.report.error(error))
}

/// One file's failure does not stop the others.
pub async fn sync_all(router: &Rc<Router>, members: Vec<Rc<Member>>) -> Result<()> {
    let syncs = stream::iter(&members).map(|member| sync(router, member));
    syncs.buffer_unordered(MAX_SYNCING).fold(Ok(()), async |first, next| first.and(next)).await
}

/// Returns when the records that a stream has now are on the backing's stable storage.
pub async fn sync(router: &Rc<Router>, member: &Rc<Member>) -> Result<()> {
    let (Env { me, journal, runtime, settings, .. }, stream) = (&*router.env, member.info.id);
    // A recovered stream learns where it ends by joining.
    if member.status() == Status::Joining && stream.rank != *me {
        step(router, member, Ask::Join(stream)).await?;
    }
    let mut target = u64::MAX;
    for attempt in 0..MAX_FRUITLESS {
        target = journal.settle_end(stream, target);
        let is_merged = || journal.has_merged(stream, target);
        // Cuts leave the stream out while its older records are being set aside.
        drop(member.saving.acquire(1).await);
        if is_merged() {
            return Ok(());
        }
        if attempt > 1 {
            runtime.sleep(backoff(attempt - 2)).await;
        }
        // A barrier also waits for other ranks' records, and a petition for later ones too. It is left
        // to run alone only after a deadline, so that a writer cannot pile them up.
        let (router, asker, due) =
            (router.clone(), member.clone(), runtime.now() + settings.deadline);
        let barrier =
            Box::pin(async move { step(&router, &asker, Ask::Barrier(Purpose::Sync)).await });
        let overtaken = pin!(member.changed.until(|| runtime.now() >= due && is_merged()));
        match select(barrier, overtaken).await {
            Either::Left((outcome, _)) => outcome?,
            Either::Right(((), barrier)) => runtime.spawn(async { drop(barrier.await) }),
        }
    }
    Err(Error::new(Errno::IO, "the file's owner keeps leaving this rank's records out"))
}

/// Runs for as long as the stream does.
pub async fn tend(router: Rc<Router>, member: Rc<Member>) {
    let (Env { me, journal, runtime, settings, report, .. }, stream) =
        (&*router.env, member.info.id);
    let mut failures = 0;
    // When the oldest pending record was first seen, with the mark at that time.
    let mut waiting: Option<(Stamp, u64)> = None;
    // When the stream was first seen to have no handle, with the number of opens by that time.
    let mut closed: Option<(Stamp, u64)> = None;
    while let Some(backlog) = journal.backlog(stream) {
        let (now, State { status, voided, shared, .. }) = (runtime.now(), member.state.get());
        if let Some((since, _)) =
            waiting.take_if(|(_, mark)| *mark != backlog.merged || backlog.sealed == 0)
        {
            report.count(since, |counters, ns| counters.merge_delay_ns = ns);
        }
        let hasty = stream.rank != *me || backlog.pressed || !matches!(status, Status::Joined(_));
        let due = if backlog.sealed > 0 || voided || status == Status::Joining {
            let (since, _) = *waiting.get_or_insert((now, backlog.merged));
            let due = since + if shared { settings.interval } else { settings.linger };
            let urgent = hasty || voided || backlog.sealed >= settings.stripe;
            if urgent || now >= due {
                let failed = step(&router, &member, Ask::Merge { urgent }).await.is_err();
                let stuck = journal.backlog(stream).is_some_and(|it| it.merged == backlog.merged);
                failures = if failed || stuck { failures + 1 } else { 0 };
                if failed || failures > 2 {
                    runtime.sleep(backoff(failures)).await;
                }
                continue;
            }
            journal.watch(stream, settings.stripe.max(backlog.pending + 1), false);
            due
        } else if backlog.pending > 0 {
            now + CALL_POLL
        } else if backlog.in_use {
            journal.watch(stream, 1, true);
            member.changed.wait().await;
            continue;
        } else {
            closed.take_if(|(_, opens)| *opens != backlog.opens);
            let (since, _) = *closed.get_or_insert((now, backlog.opens));
            if (hasty || now >= since + settings.linger) && journal.retire(stream) {
                // The next cut finds the stream closed. If this one fails, a later one will.
                if !matches!(status, Status::Gone { .. }) {
                    // No notice would tell this rank how a petition went.
                    member.state.with(|state| state.relay = None);
                    let _ = router.ask(member.file(), Ask::Merge { urgent: hasty }).await;
                }
                break;
            }
            journal.watch(stream, 1, false);
            (since + settings.linger).max(now + CALL_POLL)
        };
        runtime.wait_until(due, &member.changed).await;
    }
    router.members.withdraw(&member);
}
