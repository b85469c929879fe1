//! Calls to many ranks at once, relayed through a tree so that no rank exchanges many messages.
//!
//! The tree keeps no state. A rank splits the ranks that it must reach into groups by a hash of their
//! ids, and hands each group to its lowest member, which does the same. So the same ranks relay for the
//! same others from one epoch to the next, whoever else comes and goes.
//!
//! A relay only saves messages. One that is silent is passed over, and the root itself calls any rank
//! that the tree did not reach: only that call can leave a rank out.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join, join_all};

use super::Core;
use super::calls::{Wait, silence};
use super::clock::Offset;
use super::message::{Leg, Relayed, Reply, Request};
use crate::{RankId, Result};

/// When and how a rank relays its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree {
    /// The most ranks that are called directly, which is quicker.
    pub threshold: usize,
    /// How many ranks each one passes a call on to.
    pub fanout: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self { threshold: 32, fanout: 16 }
    }
}

pub struct Reached {
    /// The rank that was called: the one that replied, or its first relay.
    pub via: RankId,
    /// Of the clock of the rank that replied, with the errors of every hop.
    pub offset: Offset,
    pub reply: Reply,
}

/// The outcome of each leg that a rank was reached for, by the leg's position.
type Outcomes = Vec<(usize, Result<Reached>)>;

impl Core {
    /// Whether calls to these ranks go through the tree.
    pub(super) fn is_crowd(&self, mut ranks: impl ExactSizeIterator<Item = RankId>) -> bool {
        ranks.len() > self.tree.get().threshold && !ranks.any(|rank| self.is_dated(rank))
    }

    /// Makes each leg's call, and gives the outcomes in the same order. `owner` relays nothing.
    pub(super) async fn call_all(
        self: &Rc<Self>,
        legs: Vec<Leg>,
        owner: RankId,
    ) -> Vec<Result<Reached>> {
        let crowd = self.is_crowd(legs.iter().map(|leg| leg.to));
        let (relayed, direct): (Vec<_>, Vec<_>) = legs
            .into_iter()
            .enumerate()
            .partition(|(_, leg)| crowd && leg.to != owner && !self.is_in_doubt(leg.to));
        let call_each = |legs: Vec<(usize, Leg)>| {
            join_all(legs.into_iter().map(async |(number, Leg { to, request })| {
                (number, self.hop(to, request, Wait::Full).await)
            }))
        };
        let through_tree = async {
            let mut outcomes = self.spread(self.me, self.me, 0, relayed.clone()).await;
            outcomes.sort_by_key(|(number, _)| *number);
            let mut rest = relayed;
            rest.retain(|(number, _)| outcomes.binary_search_by_key(number, |(n, _)| *n).is_err());
            if_planted!(
                TrustRelays,
                rest.drain(..)
                    .for_each(|(number, leg)| outcomes.push((number, Err(silence(leg.to)))))
            );
            outcomes.extend(call_each(rest).await);
            outcomes
        };
        let (mut outcomes, others) = join(call_each(direct), through_tree).await;
        outcomes.extend(others);
        outcomes.sort_by_key(|(number, _)| *number);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    /// Calls without waiting for the replies.
    pub(super) fn tell_all(self: &Rc<Self>, legs: Vec<Leg>) {
        self.spawn(move |core| async move { drop(core.call_all(legs, core.me).await) });
    }

    pub(super) async fn serve_relay(
        self: &Rc<Self>,
        from: RankId,
        root: RankId,
        depth: u32,
        legs: Vec<Leg>,
    ) -> Reply {
        let outcomes = self.spread(from, root, depth, legs.into_iter().enumerate().collect()).await;
        let relayed = |(leg, outcome): (usize, Result<Reached>)| Relayed {
            leg: leg as u32,
            outcome: outcome.map(|reached| (reached.offset, reached.reply)),
        };
        Reply::Relayed(outcomes.into_iter().map(relayed).collect())
    }

    /// Serves this rank's own legs, which came from `parent`, and passes the others on.
    fn spread(
        self: &Rc<Self>,
        parent: RankId,
        root: RankId,
        depth: u32,
        legs: Vec<(usize, Leg)>,
    ) -> LocalBoxFuture<'_, Outcomes> {
        let (own, others): (Vec<_>, Vec<_>) =
            legs.into_iter().partition(|(_, leg)| leg.to == self.me);
        let fanout = self.tree.get().fanout.max(1);
        let few = others.len() <= fanout;
        let mut groups = BTreeMap::<u128, Vec<_>>::new();
        for (number, leg) in others {
            let group =
                if few { leg.to.0 } else { (scatter(leg.to, depth) % fanout as u64).into() };
            groups.entry(group).or_default().push((number, leg));
        }
        let passed = groups.into_values().map(move |group| self.pass_on(root, depth + 1, group));
        let served = own.into_iter().map(move |(number, Leg { request, .. })| async move {
            let noticed =
                if let Request::Notice(notice) = &request { Some(notice.file) } else { None };
            let reply = self.clone().serve(root, request).await;
            if let Some(file) = noticed {
                self.set_relay(file, Some(parent).filter(|parent| *parent != root));
            }
            (number, reply.map(|reply| Reached { via: self.me, offset: Offset::default(), reply }))
        });
        let all = join(join_all(passed), join_all(served));
        all.map(|(passed, served)| passed.into_iter().flatten().chain(served).collect())
            .boxed_local()
    }

    /// Hands a group to its lowest rank. If that fails, this rank takes its place, so that any number
    /// of dead ranks cost one wait for each level of the tree.
    async fn pass_on(
        self: &Rc<Self>,
        root: RankId,
        depth: u32,
        mut group: Vec<(usize, Leg)>,
    ) -> Outcomes {
        let Some(via) = group.iter().map(|(_, leg)| leg.to).min() else { return Vec::new() };
        let (sent, legs) = (self.now(), group.iter().map(|(_, leg)| leg.clone()).collect());
        let hop = self.hop(via, Request::Relay { root, depth, legs }, Wait::Brief).await;
        let Ok(Reached { offset: first, reply: Reply::Relayed(relayed), .. }) = hop else {
            group.retain(|(_, leg)| leg.to != via);
            if_planted!(TrustRelays, group.clear());
            return self.spread(root, root, depth, group).await;
        };
        let mut numbers: Vec<_> = group.into_iter().map(|(number, _)| Some(number)).collect();
        let reached = |(rest, reply)| Reached { via, offset: first.then(rest, sent), reply };
        let outcomes = relayed.into_iter().filter_map(|Relayed { leg, outcome }| {
            Some((numbers.get_mut(leg as usize)?.take()?, outcome.map(reached)))
        });
        outcomes.collect()
    }

    /// One call, with the times of its cuts put on the other rank's clock.
    async fn hop(self: &Rc<Self>, to: RankId, mut request: Request, wait: Wait) -> Result<Reached> {
        let times = request.times();
        if !times.is_empty() {
            let offset = self.calibrate_with(to, wait).await.ok_or_else(|| silence(to))?;
            times.into_iter().for_each(|time| *time = offset.to_theirs(*time).1);
        }
        let reply = self.call_with(to, request, wait).await?;
        Ok(Reached { via: to, offset: self.offset(to).ok_or_else(|| silence(to))?, reply })
    }
}

/// A number that looks random, and is always the same for one rank and one `salt`.
pub fn scatter(rank: RankId, salt: u32) -> u64 {
    let seed = (rank.0 >> 64) as u64 ^ rank.0 as u64;
    fastrand::Rng::with_seed(seed.wrapping_add(u64::from(salt) << 40)).u64(..)
}
