//! Divides an epoch's time among builders, going by digests alone.
//!
//! A digest's records are taken to be evenly spread between its first and its last. Where that is wrong
//! the ranges are uneven, and a builder that gets far too much ends the epoch early.

use serde::{Deserialize, Serialize};

use super::summary::{Digest, Fetched, Input, Limits};
use crate::clock::Skew;
use crate::{RankId, Stamp, StreamId};

/// A builder is worth having for a stripe, or for one part in this many of an epoch's most records.
const RECORD_PARTS: f64 = 16.0;
/// A full digest of at most this many records is worth a range of its own, to save sending it.
const FEW_RECORDS: u64 = 256;
/// How many times its fair share a builder may take, for the ranges that it holds most of.
const GREED: f64 = 1.5;

#[derive(Debug, PartialEq)]
pub struct Division {
    /// In file order, each with its builder and, for each source, the position of its member in the state.
    pub ranges: Vec<(RankId, Range, Vec<usize>)>,
    /// Records after this are left for the next epoch.
    pub horizon: Option<Stamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    /// Where it would start in the file, if its windows left out nothing at their starts.
    pub offset: u64,
    pub sources: Vec<Source>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub holder: RankId,
    pub window: Window,
    /// Of the holder's clock from the owner's.
    pub skew: Skew,
    pub late_before: Stamp,
    /// All that the window has, if that came with the cut.
    pub fetched: Option<Fetched>,
}

/// Of the records between two positions, those between two times on their holder's clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub stream: StreamId,
    pub from: u64,
    pub to: u64,
    pub after: Option<Stamp>,
    pub until: Stamp,
}

/// Digests with their times on the owner's clock, each with its holder.
struct Load(Vec<(RankId, Digest)>);

impl Load {
    /// About how many bytes and records there are up to `time`, of one holder or of all.
    fn until(&self, time: Stamp, of: Option<RankId>) -> (f64, f64) {
        let begun = self
            .0
            .iter()
            .filter(|(holder, it)| it.first <= time && of.is_none_or(|of| of == *holder));
        begun.fold((0.0, 0.0), |sum, (_, digest)| {
            let since_first = |time: Stamp| time.0.abs_diff(digest.first.0) as f64 + 1.0;
            let share = (since_first(time) / since_first(digest.last)).min(1.0);
            (sum.0 + share * digest.bytes as f64, sum.1 + share * digest.records as f64)
        })
    }

    /// The load up to `time`, in units of `limits`.
    fn weight(&self, time: Stamp, limits: Limits) -> f64 {
        let (bytes, records) = self.until(time, None);
        (bytes / limits.bytes as f64).max(records / limits.records as f64)
    }

    /// The first time from `low` to `high` by which the load reaches `weight`, or else `high`.
    fn reaches(&self, weight: f64, limits: Limits, (mut low, mut high): (Stamp, Stamp)) -> Stamp {
        while low < high {
            let middle = Stamp(((i128::from(low.0) + i128::from(high.0)) >> 1) as i64);
            if self.weight(middle, limits) >= weight {
                high = middle;
            } else {
                low = middle.shifted(1);
            }
        }
        high
    }

    /// Gives each range to the builder that holds most of it, if it has room, and the others out in runs.
    /// Neighbours that get one builder are joined.
    fn deal(
        &self,
        ends: &[Stamp],
        builders: &[RankId],
        fair: f64,
        limits: Limits,
    ) -> Vec<(RankId, Stamp)> {
        let (mut loads, mut turn) = (vec![0.0; builders.len()], 0);
        let (mut dealt, mut after) = (Vec::<(RankId, Stamp)>::new(), Stamp::MIN);
        for &end in ends {
            let weight = self.weight(end, limits) - self.weight(after, limits);
            let bytes = |of| self.until(end, of).0 - self.until(after, of).0;
            let half = bytes(None) / 2.0;
            let holder = (0..builders.len()).find(|n| bytes(Some(builders[*n])) > half);
            let holder = holder.filter(|n| loads[*n] == 0.0 || loads[*n] + weight <= fair * GREED);
            if loads[turn] + weight / 2.0 > fair {
                turn = (0..builders.len())
                    .min_by(|a, b| f64::total_cmp(&loads[*a], &loads[*b]))
                    .unwrap_or(0);
            }
            let chosen = holder.unwrap_or(turn);
            loads[chosen] += weight;
            dealt.pop_if(|(last, _)| *last == builders[chosen]);
            dealt.push((builders[chosen], end));
            after = end;
        }
        dealt
    }
}

/// Divides about `limits` at most, which are to go at `offset`. The first builder gets a small epoch.
pub fn divide(
    inputs: &[Input],
    offset: u64,
    builders: &[RankId],
    limits: Limits,
    (stripe, grain): (u64, u64),
) -> Division {
    let converted = inputs.iter().flat_map(|input| {
        let ours = |time| input.clock.skew().to_ours(time);
        let convert =
            move |it: &Digest| Digest { first: ours(it.first), last: ours(it.last), ..*it };
        input.summary.digests.iter().map(move |digest| (input.holder, convert(digest)))
    });
    let load = Load(converted.collect());
    let digests = || load.0.iter().map(|(_, digest)| digest);
    let span = digests().map(|it| it.first).min().zip(digests().map(|it| it.last).max());
    let Some((first, last)) = span else { return Division { ranges: Vec::new(), horizon: None } };
    // Nothing may overtake a record that its holder had no room to sum up.
    let unseen = inputs.iter().filter_map(|it| Some(it.clock.skew().to_ours(it.summary.more?)));
    let full = Some(load.reaches(1.0, limits, (first, last))).filter(|end| *end < last);
    let horizon = unseen.chain(full).min();
    let end = horizon.map_or(last, |horizon| horizon.min(last));

    let ((bytes, records), weight) = (load.until(end, None), load.weight(end, limits));
    let wanted = (bytes / stripe as f64).max(records * RECORD_PARTS / limits.records as f64);
    let count = (wanted.ceil() as usize).clamp(1, builders.len());
    let fair = weight / count as f64;
    let dealt = if count == 1 {
        vec![(builders[0], end)]
    } else {
        let even = (1..count).map(|n| load.reaches(fair * n as f64, limits, (first, end)));
        let bulky = digests().filter(|it| it.bytes >= grain && it.records <= FEW_RECORDS);
        let mut ends: Vec<_> = even.chain(bulky.map(|it| it.last.min(end))).chain([end]).collect();
        ends.sort();
        ends.dedup();
        load.deal(&ends, builders, fair, limits)
    };
    let mut after = None;
    let ranges = dealt.into_iter().map(|(builder, until)| {
        let (range, members) = range(inputs, offset, after.replace(until), until);
        (builder, range, members)
    });
    Division { ranges: ranges.collect(), horizon }
}

fn range(inputs: &[Input], offset: u64, after: Option<Stamp>, until: Stamp) -> (Range, Vec<usize>) {
    let (mut range, mut members) = (Range { offset, sources: Vec::new() }, Vec::new());
    for &Input { member, holder, clock, until: cut, late_before, ref summary } in inputs {
        let theirs = |time| clock.skew().to_theirs(time).min(cut);
        let (after, until) = (after.map(theirs), theirs(until));
        let sum = |chosen: &dyn Fn(&Digest) -> bool| -> u64 {
            summary.digests.iter().filter(|digest| chosen(digest)).map(|digest| digest.bytes).sum()
        };
        let (before, begun) = (sum(&|it| Some(it.last) <= after), sum(&|it| it.first <= until));
        range.offset += before;
        if before < begun {
            let (from, to) = (summary.from + before, summary.from + begun);
            let window = Window { stream: summary.stream, from, to, after, until };
            let whole = after.is_none() && summary.digests.iter().all(|it| it.last <= until);
            let fetched = summary.fetched.as_ref().filter(|_| whole).cloned();
            range.sources.push(Source { holder, window, skew: clock.skew(), late_before, fetched });
            members.push(member);
        }
    }
    (range, members)
}
