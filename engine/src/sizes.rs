//! The exact size of an active file: the length of a frame, and what each member has beyond its mark.
//!
//! A file's owner finds that with one wave of calls, which all who have asked meanwhile share. It takes the
//! frame from the backing, so no epoch is waited for, and any rank can do the same if the owner cannot.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::clock::Estimate;
use crate::format::frame::{State, Work};
use crate::format::listing::Head;
use crate::journal::Tally;
use crate::member::Router;
use crate::peers::{Wait, tree};
use crate::runtime::{Batches, Shared};
use crate::wire::{Ask, Extent, Leg, Marked, Purpose, Reply, Request};
use crate::{File, FileKey, RankId, Result, Stamp, StreamId};

/// The members of all the states that are kept, so that a frame is not read for each `stat`.
const MAX_KEPT_MEMBERS: usize = 1 << 16;

pub struct Sizes {
    router: Rc<Router>,
    waves: Batches<(File, Head), Result<Tally>>,
    kept: Shared<Kept>,
}

#[derive(Default)]
struct Kept {
    decisions: BTreeMap<FileKey, Rc<Decision>>,
    /// Counts those that were since replaced too.
    members: usize,
}

struct Decision {
    head: Head,
    state: State,
    /// Its append is not yet in the main file.
    unwritten: bool,
    /// And may yet be undone.
    in_doubt: bool,
}

/// What the members that answered have said, with their clocks.
type Extents = BTreeMap<StreamId, (Extent, Estimate)>;

impl Sizes {
    pub fn new(router: Rc<Router>) -> Rc<Self> {
        Rc::new(Self { router, waves: Batches::new(), kept: Shared::default() })
    }

    /// `head` must have been read after the caller began.
    pub async fn measure(self: &Rc<Self>, file: File, head: Head) -> Result<Tally> {
        let sizes = self.clone();
        let work = async move || Box::pin(sizes.ask(file, head)).await;
        self.waves.join(&self.router.env.runtime, (file, head), work).await
    }

    async fn ask(&self, file: File, head: Head) -> Result<Tally> {
        let Router { env, members, .. } = &*self.router;
        if let Some(owner) = head.owner().filter(|owner| *owner != env.me) {
            let relay = members.relay(file).map(|relay| (relay, Wait::Brief));
            for (rank, wait) in relay.into_iter().chain([(owner, Wait::Full)]) {
                let reply = env.peers.call_with(rank, Request::Measure(file, head), wait).await;
                if let Ok(Reply::Measured(tally)) = reply {
                    return Ok(tally);
                }
            }
        }
        let counted = match self.count(file, head).await {
            // Most likely the head has moved on, and the frame's extent was used again.
            Err(_) => match env.disk.store().head(file).await?.found() {
                Some(head) => self.count(file, head).await.ok().flatten(),
                None => Some(Tally::default()),
            },
            Ok(counted) => counted,
        };
        match counted {
            Some(tally) => Ok(tally),
            None => {
                self.router.ask(file, Ask::Barrier(Purpose::Read)).await.map(|_| Tally::default())
            }
        }
    }

    async fn decision(&self, file: File, head: Head) -> Result<Rc<Decision>> {
        let kept = self.kept.with(|kept| kept.decisions.get(&file.key).cloned());
        if let Some(decision) = kept.filter(|decision| decision.head == head) {
            return Ok(decision);
        }
        let frame = self.router.env.disk.store().read_frame(file.key, head).await?;
        let unwritten = !head.is_finished() && frame.work.appended().is_some();
        let in_doubt = unwritten && matches!(frame.work, Work::AppendOnce { .. });
        let decision = Rc::new(Decision { head, state: frame.state, unwritten, in_doubt });
        self.kept.with(|kept| {
            if kept.members > MAX_KEPT_MEMBERS {
                *kept = Kept::default();
            }
            // A state takes about as much room as eight of its members.
            kept.members += decision.state.members.len() + 8;
            kept.decisions.insert(file.key, decision.clone());
        });
        Ok(decision)
    }

    /// None if only a merge can tell.
    async fn count(&self, file: File, head: Head) -> Result<Option<Tally>> {
        let env = &self.router.env;
        let mut decision = self.decision(file, head).await?;
        let (extents, ended) = self.wave(file, &decision).await;
        // Ends only rise, so they also hold for any later frame.
        if ended || extents.values().any(|(extent, _)| extent.epoch > Some(head.epoch)) {
            let Some(head) = env.disk.store().head(file).await?.found() else {
                return Ok(Some(Tally::default()));
            };
            decision = self.decision(file, head).await?;
        }
        let Decision { ref state, unwritten, in_doubt, .. } = *decision;
        if in_doubt && state.members.iter().any(|member| !extents.contains_key(&member.stream)) {
            return Ok(None);
        }
        let mut tally = Tally { len: state.len, date: None, unmerged: unwritten };
        let (mut newest, mut error) = (Stamp::MIN, Duration::ZERO);
        for member in &state.members {
            let Some((extent, clock)) = extents.get(&member.stream) else { continue };
            let Some(end) = extent.end.filter(|_| member.voided.is_none()) else { return Ok(None) };
            error = error.max(clock.error_after(env.settings.deadline));
            if end > member.mark {
                (tally.len, tally.unmerged) = (tally.len + end - member.mark, true);
                newest = newest.max(clock.skew().to_ours(extent.stamp) + clock.error());
            }
            if end > member.mark || unwritten {
                tally.date = tally.date.max(extent.date);
            }
        }
        // Whatever is appended after this must come out later than all that was counted, on any two clocks.
        let due = newest.min(env.runtime.now()) + (2 * error).min(env.settings.deadline);
        if state.members.len() > 1 && due > env.runtime.now() {
            env.runtime.sleep_until(due).await;
        }
        Ok(Some(tally))
    }

    /// Also says whether one of the streams may have ended.
    async fn wave(&self, file: File, Decision { head, state, .. }: &Decision) -> (Extents, bool) {
        let (env, mut held) = (&self.router.env, BTreeMap::<RankId, Vec<Marked>>::new());
        for member in &state.members {
            held.entry(member.holder).or_default().push(member.into());
            if (member.missed || member.voided.is_some()) && head.owner() != Some(env.me) {
                env.peers.doubt(member.holder);
            }
        }
        let leg = |(to, streams): (&RankId, &Vec<Marked>)| Leg {
            to: *to,
            request: Request::Extents(file, streams.clone()),
        };
        let outcomes = tree::call_all(&env.peers, held.iter().map(leg).collect(), env.me).await;
        let (mut extents, mut ended) = (Extents::new(), false);
        for (streams, outcome) in held.values().zip(outcomes) {
            match outcome {
                Ok(tree::Reached { clock, reply: Reply::Extents(found), .. }) => {
                    ended |= found.len() < streams.len();
                    extents.extend(found.into_iter().map(|it| (it.stream, (it, clock))));
                }
                // It may have unmounted since, with all of its records merged.
                _ => ended = true,
            }
        }
        (extents, ended)
    }
}
