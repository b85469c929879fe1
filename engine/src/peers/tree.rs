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

use super::calls::{Peers, Wait, silence};
use crate::clock::Estimate;
use crate::wire::{Leg, Relayed, Reply, Request};
use crate::{RankId, Result};

pub struct Reached {
    /// The rank that was called: the one that replied, or its first relay.
    pub via: RankId,
    /// Of the rank that replied, with the errors of every hop.
    pub clock: Estimate,
    pub reply: Reply,
}

/// The outcome of each leg that a rank was reached for, by the leg's position.
type Outcomes = Vec<(usize, Result<Reached>)>;

/// Makes each leg's call, and gives the outcomes in the same order. `owner` relays nothing.
pub async fn call_all(peers: &Rc<Peers>, legs: Vec<Leg>, owner: RankId) -> Vec<Result<Reached>> {
    let crowd = legs.len() > peers.tree.threshold;
    let is_relayed = |(_, leg): &(_, Leg)| crowd && leg.to != owner && !peers.is_in_doubt(leg.to);
    let (relayed, direct): (Vec<_>, Vec<_>) = legs.into_iter().enumerate().partition(is_relayed);
    let call_each = |legs: Vec<(usize, Leg)>| {
        join_all(legs.into_iter().map(async |(number, Leg { to, request })| {
            (number, hop(peers, to, request, Wait::Full).await)
        }))
    };
    let through_tree = async {
        let mut outcomes = spread(peers, (peers.me, peers.me), 0, relayed.clone()).await;
        outcomes.sort_by_key(|(number, _)| *number);
        let mut rest = relayed;
        rest.retain(|(number, _)| outcomes.binary_search_by_key(number, |(n, _)| *n).is_err());
        outcomes.extend(call_each(rest).await);
        outcomes
    };
    let (mut outcomes, others) = join(call_each(direct), through_tree).await;
    outcomes.extend(others);
    outcomes.sort_by_key(|(number, _)| *number);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

/// Calls without waiting for the replies.
pub fn tell_all(peers: &Rc<Peers>, legs: Vec<Leg>) {
    let owned = peers.clone();
    peers.runtime.spawn(async move { drop(call_all(&owned, legs, owned.me).await) });
}

pub async fn relay(peers: &Rc<Peers>, from: (RankId, RankId), depth: u32, legs: Vec<Leg>) -> Reply {
    let outcomes = spread(peers, from, depth, legs.into_iter().enumerate().collect()).await;
    let relayed = |(leg, outcome): (usize, Result<Reached>)| Relayed {
        leg: leg as u32,
        outcome: outcome.map(|reached| (reached.clock, reached.reply)),
    };
    Reply::Relayed(outcomes.into_iter().map(relayed).collect())
}

/// Serves this rank's own legs, which came from `root` by way of `parent`, and passes the others on.
fn spread(
    peers: &Rc<Peers>,
    (root, parent): (RankId, RankId),
    depth: u32,
    legs: Vec<(usize, Leg)>,
) -> LocalBoxFuture<'_, Outcomes> {
    let (own, others): (Vec<_>, Vec<_>) = legs.into_iter().partition(|(_, leg)| leg.to == peers.me);
    let fanout = peers.tree.fanout.max(1);
    let few = others.len() <= fanout;
    let mut groups = BTreeMap::<u128, Vec<_>>::new();
    for (number, leg) in others {
        let group = if few { leg.to.0 } else { (scatter(leg.to, depth) % fanout as u64).into() };
        groups.entry(group).or_default().push((number, leg));
    }
    let passed = groups.into_values().map(move |group| pass_on(peers, root, depth + 1, group));
    let served = own.into_iter().map(move |(number, Leg { request, .. })| async move {
        let reply = peers.serve(root, (parent != root).then_some(parent), request).await;
        (number, reply.map(|reply| Reached { via: peers.me, clock: Estimate::default(), reply }))
    });
    let all = join(join_all(passed), join_all(served));
    all.map(|(passed, served)| passed.into_iter().flatten().chain(served).collect()).boxed_local()
}

/// Hands a group to its lowest rank. If that fails, this rank takes its place, so that any number
/// of dead ranks cost one wait for each level of the tree.
async fn pass_on(
    peers: &Rc<Peers>,
    root: RankId,
    depth: u32,
    mut group: Vec<(usize, Leg)>,
) -> Outcomes {
    let Some(via) = group.iter().map(|(_, leg)| leg.to).min() else { return Vec::new() };
    let (sent, legs) = (peers.runtime.now(), group.iter().map(|(_, leg)| leg.clone()).collect());
    let hop = hop(peers, via, Request::Relay { root, depth, legs }, Wait::Brief).await;
    let Ok(Reached { clock: first, reply: Reply::Relayed(relayed), .. }) = hop else {
        group.retain(|(_, leg)| leg.to != via);
        return spread(peers, (root, root), depth, group).await;
    };
    let mut numbers: Vec<_> = group.into_iter().map(|(number, _)| Some(number)).collect();
    let reached = |(rest, reply)| Reached { via, clock: first.then(rest, sent), reply };
    let outcomes = relayed.into_iter().filter_map(|Relayed { leg, outcome }| {
        Some((numbers.get_mut(leg as usize)?.take()?, outcome.map(reached)))
    });
    outcomes.collect()
}

/// One call, with the times of its cuts put on the other rank's clock.
async fn hop(peers: &Rc<Peers>, to: RankId, mut request: Request, wait: Wait) -> Result<Reached> {
    let times = request.times();
    if !times.is_empty() {
        let clock = peers.calibrate(to, wait).await.ok_or_else(|| silence(to))?;
        times.into_iter().for_each(|time| *time = clock.to_theirs(*time).1);
    }
    let reply = peers.call_with(to, request, wait).await?;
    Ok(Reached { via: to, clock: peers.clock(to).ok_or_else(|| silence(to))?, reply })
}

/// A number that looks random, and is always the same for one rank and one `salt`.
pub fn scatter(rank: RankId, salt: u32) -> u64 {
    let seed = (rank.0 >> 64) as u64 ^ rank.0 as u64;
    fastrand::Rng::with_seed(seed.wrapping_add(u64::from(salt) << 40)).u64(..)
}
