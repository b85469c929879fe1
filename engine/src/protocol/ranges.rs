//! Divides an epoch's time among mergers, going by digests alone.
//!
//! A stream's records are taken to be evenly spread between its first and its last. Where that is wrong
//! the ranges are uneven, and a merger that gets far too much ends the epoch early.

use super::message::Digest;
use super::plan::{Input, Limits};
use crate::Stamp;

/// A merger is worth having for a stripe, or for this share of an epoch's most records.
const RECORDS_SHARE: f64 = 1.0 / 16.0;

#[derive(Debug, PartialEq, Eq)]
pub struct Ranges {
    /// The last moment of each range, on the owner's clock. None if there are no records.
    pub ends: Vec<Stamp>,
    /// Records after this are left for the next epoch.
    pub horizon: Option<Stamp>,
}

/// The digests of streams that have records, with their times converted.
struct Load(Vec<Digest>);

impl Load {
    /// About how many bytes and records there are up to `time`.
    fn until(&self, time: Stamp) -> (f64, f64) {
        self.0.iter().filter(|digest| digest.first <= time).fold((0.0, 0.0), |sum, digest| {
            let since_first = |time: Stamp| time.0.abs_diff(digest.first.0) as f64 + 1.0;
            let share = (since_first(time) / since_first(digest.last)).min(1.0);
            (sum.0 + share * digest.bytes as f64, sum.1 + share * digest.records as f64)
        })
    }

    /// The load up to `time`, in units of `limits`.
    fn weight(&self, time: Stamp, limits: Limits) -> f64 {
        let (bytes, records) = self.until(time);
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
}

/// Gives at most `mergers` ranges of like load, each of about `limits` at most.
pub fn divide(inputs: &[Input], mergers: usize, limits: Limits, stripe: u64) -> Ranges {
    let converted = |input: &Input| {
        let digest = input.digest.filter(|(digest, _)| digest.records > 0)?.0;
        let (first, last) = (input.offset.to_ours(digest.first), input.offset.to_ours(digest.last));
        Some(Digest { first, last, ..digest })
    };
    let load = Load(inputs.iter().filter_map(converted).collect());
    let first = load.0.iter().map(|digest| digest.first).min();
    let Some((first, last)) = first.zip(load.0.iter().map(|digest| digest.last).max()) else {
        return Ranges { ends: Vec::new(), horizon: None };
    };
    // Nothing may overtake a record that its holder had no room to describe.
    let undescribed =
        inputs.iter().filter_map(|input| Some(input.offset.to_ours(input.described.more?))).min();
    let full = Some(load.reaches(mergers as f64, limits, (first, last))).filter(|end| *end < last);
    let horizon = undescribed.into_iter().chain(full).min();
    let end = horizon.map_or(last, |horizon| horizon.min(last));

    let (bytes, records) = load.until(end);
    let wanted = (bytes / stripe as f64).max(records / (limits.records as f64 * RECORDS_SHARE));
    let weight = load.weight(end, limits);
    let count = (wanted.max(weight).ceil() as usize).clamp(1, mergers);
    let boundary = |n| load.reaches(weight * n as f64 / count as f64, limits, (first, end));
    let mut ends: Vec<Stamp> = (1..count).map(boundary).chain([end]).collect();
    ends.dedup();
    Ranges { ends, horizon }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::clock::Offset;
    use crate::protocol::message::{Described, Standing};
    use crate::{RankId, StreamId};

    const LIMITS: Limits = Limits { bytes: 1000, records: 1000 };

    /// A stream of 10-byte records, on a clock that is an hour ahead.
    fn input(records: u64, first: i64, last: i64, more: Option<i64>) -> Input {
        let stamp = |time| Stamp(time + 3_600_000_000_000);
        let digest =
            Digest { records, bytes: 10 * records, first: stamp(first), last: stamp(last) };
        Input {
            holder: RankId(1),
            offset: Offset::exactly(stamp(0).0),
            late_before: Stamp::MIN,
            described: Described {
                stream: StreamId::default(),
                host: String::new(),
                standing: Standing::Open,
                from: 0,
                records: Vec::new(),
                more: more.map(stamp),
            },
            digest: Some((digest, Stamp::MAX)),
        }
    }

    fn ranges(ends: &[i64], horizon: Option<i64>) -> Ranges {
        Ranges { ends: ends.iter().copied().map(Stamp).collect(), horizon: horizon.map(Stamp) }
    }

    #[test]
    fn ranges_are_shorter_where_records_are_denser() {
        let inputs = [input(16, 1, 1024, None), input(48, 1025, 1120, None)];
        let limits = Limits { bytes: 1024, records: 1024 };
        assert_eq!(divide(&inputs, 4, limits, 1), ranges(&[1024, 1056, 1088, 1120], None));
    }

    #[test]
    fn less_than_a_stripe_has_one_merger() {
        assert_eq!(divide(&[input(5, 1, 9, None)], 4, LIMITS, 50), ranges(&[9], None));
    }

    #[test]
    fn an_epoch_ends_when_every_merger_is_full() {
        let inputs = [input(800, 1, 1024, None)];
        assert_eq!(divide(&inputs, 2, LIMITS, 1), ranges(&[128, 256], Some(256)));
    }

    #[test]
    fn no_range_passes_a_record_that_was_not_described() {
        let inputs = [input(2, 1, 5, Some(7)), input(2, 2, 20, None)];
        assert_eq!(divide(&inputs, 1, LIMITS, 1), ranges(&[7], Some(7)));
    }
}
