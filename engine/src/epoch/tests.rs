use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::*;
use crate::clock::Estimate;
use crate::error::Hindrance;
use crate::format::Writer;
use crate::format::envelope::Enveloped;
use crate::format::frame::*;
use crate::format::index::Entry;
use crate::format::listing::Phase;
use crate::journal::RecordInfo;
use crate::{Date, Epoch, FileId, RankId, Stamp, StreamId};

const PIN: Pin = Pin { inode: 7, epoch: Epoch(0), nonce: 0 };
const NO_LIMIT: Limits = Limits { bytes: 1 << 40, records: 1 << 40 };
/// Every rank's clock is ahead by this, times its number.
const HOUR: i64 = 3_600_000_000_000;

fn stream(rank: u128) -> StreamId {
    StreamId { rank: RankId(rank), serial: 0 }
}

/// Of 100 bytes, with members from rank 1 on, each merged up to 10.
fn state(members: u128) -> State {
    State {
        id: FileId(1),
        epoch: Epoch(3),
        inode: 7,
        birth: Birth::Unknown,
        path: Vec::new(),
        pin: Some(PIN),
        len: 100,
        index_len: 50,
        indexed: true,
        members: (1..=members)
            .map(|rank| Member { mark: 10, ..Member::new(stream(rank)) })
            .collect(),
        unconfirmed: Vec::new(),
        edits: Vec::new(),
    }
}

fn block(offset: u64, len: u32) -> Block {
    Block { offset, len, crc: 0, stager: RankId(1), staged_at: 0 }
}

/// `records` have true times and lengths.
fn records(rank: u128, records: &[(i64, u64)]) -> Vec<RecordInfo> {
    let (ahead, writer) = (rank as i64 * HOUR, Writer::default());
    records
        .iter()
        .map(|&(time, len)| RecordInfo { stamp: Stamp(time + ahead), len, crc: 0, writer })
        .collect()
}

fn input(rank: u128, has: &[(i64, u64)], grain: u64) -> Input {
    let (mut digests, standing) = (Vec::new(), Standing::Open);
    records(rank, has).into_iter().for_each(|record| digest(&mut digests, record, grain));
    let summary =
        Summary { stream: stream(rank), standing, from: 10, digests, ..Summary::default() };
    let clock = Estimate::measure(Stamp(0), Stamp(rank as i64 * HOUR), Stamp(0));
    let (member, holder) = (rank as usize - 1, RankId(rank));
    Input { member, holder, clock, until: Stamp::MAX, late_before: Stamp::MIN, summary }
}

/// Each range's builder, and its end in true time.
fn dealt(
    inputs: &[Input],
    builders: u128,
    limits: Limits,
    sizes: (u64, u64),
) -> (Vec<(u128, i64)>, Option<i64>) {
    let builders: Vec<_> = (1..=builders).map(RankId).collect();
    let Division { ranges, horizon } = divide(inputs, 0, &builders, limits, sizes);
    let end = |range: &Range| range.sources[0].skew.to_ours(range.sources[0].window.until).0;
    (
        ranges.iter().map(|(rank, range, _)| (rank.0, end(range))).collect(),
        horizon.map(|time| time.0),
    )
}

fn even(times: std::ops::RangeInclusive<i64>) -> Vec<(i64, u64)> {
    times.map(|time| (time, 1)).collect()
}

#[test]
fn a_builder_is_added_for_each_stripe_or_for_many_records() {
    let inputs = [input(9, &even(1..=64), 999)];
    assert_eq!(dealt(&inputs, 4, NO_LIMIT, (64, 999)).0, [(1, 64)]);
    assert_eq!(dealt(&inputs, 4, NO_LIMIT, (32, 999)).0, [(1, 32), (2, 64)]);
    let few = Limits { records: 256, ..NO_LIMIT };
    assert_eq!(dealt(&inputs, 5, few, (64, 999)).0, [(1, 16), (2, 32), (3, 48), (4, 64)]);
}

#[test]
fn an_epoch_ends_at_its_limit_or_at_a_record_that_no_digest_has() {
    let mut inputs = [input(1, &even(1..=4), 999), input(2, &even(5..=64), 999)];
    assert_eq!(
        dealt(&inputs, 1, Limits { bytes: 32, ..NO_LIMIT }, (999, 999)),
        (vec![(1, 32)], Some(32))
    );
    assert_eq!(dealt(&inputs, 1, Limits { bytes: 64, ..NO_LIMIT }, (999, 999)).1, None);
    inputs[0].summary.more = Some(Stamp(7 + HOUR));
    assert_eq!(dealt(&inputs, 1, NO_LIMIT, (999, 999)), (vec![(1, 7)], Some(7)));
}

#[test]
fn records_that_came_with_the_cut_are_passed_on_only_to_a_range_that_has_them_all() {
    let mut inputs =
        [input(1, &even(1..=2), 99), input(2, &even(3..=8), 99), input(3, &[(8, 1)], 99)];
    inputs.iter_mut().for_each(|input| input.summary.fetched = Some(Fetched::default()));
    let ranges = divide(&inputs, 0, &[RankId(8), RankId(9)], NO_LIMIT, (1, 99)).ranges;
    let sources = ranges.iter().flat_map(|(_, range, _)| &range.sources);
    assert!(sources.map(|source| source.fetched.is_some()).eq([true, false, false, false]));
}

#[test]
fn large_records_are_built_where_they_are_unless_that_is_too_unfair() {
    let inputs = [input(1, &[(2, 8), (4, 8)], 8), input(2, &[(1, 8), (3, 8)], 8)];
    assert_eq!(dealt(&inputs, 2, NO_LIMIT, (8, 8)).0, [(2, 1), (1, 2), (2, 3), (1, 4)]);
    assert_eq!(dealt(&inputs, 2, NO_LIMIT, (8, 9)).0, [(1, 2), (2, 4)]);
    assert_eq!(dealt(&[input(2, &[(1, 64)], 8)], 4, NO_LIMIT, (8, 8)).0, [(2, 1)]);
    let lone: Vec<_> = (1..=8).map(|time| (time, 8)).collect();
    assert_eq!(dealt(&[input(2, &lone, 8)], 2, NO_LIMIT, (8, 8)).0, [(2, 6), (1, 8)]);
    assert_eq!(dealt(&[input(3, &lone, 8)], 2, NO_LIMIT, (8, 8)).0, [(1, 4), (2, 8)]);
}

#[test]
fn a_range_goes_to_the_holder_of_over_half_or_else_to_a_builder_that_it_leaves_nearer_fair() {
    let of = |inputs: &[Input]| dealt(inputs, 2, NO_LIMIT, (8, 8)).0;
    assert_eq!(of(&[input(1, &[(1, 2)], 8), input(2, &[(2, 14)], 8)]), [(2, 2)]);
    assert_eq!(of(&[input(2, &[(1, 8)], 8), input(3, &[(1, 8)], 8)]), [(1, 1)]);
    assert_eq!(of(&[input(3, &[(1, 8), (2, 16), (3, 8)], 8)]), [(1, 2), (2, 3)]);
}

#[test]
fn a_digest_ends_with_the_record_that_fills_it() {
    let input = input(1, &[(1, 2), (2, 6), (3, 9), (4, 1)], 8);
    assert!(input.summary.digests.iter().map(|it| (it.records, it.bytes)).eq([
        (2, 8),
        (1, 9),
        (1, 1)
    ]));
    assert_eq!(input.bytes(), 18);
    assert_eq!(Limits { bytes: 5, records: 7 }.times(3), Limits { bytes: 15, records: 21 });
}

/// As a builder would, where the byte at each position of rank R is R + 4 * position.
fn build(range: &Range, all: &[Vec<RecordInfo>], limits: Limits, size: u64) -> (Share, Vec<u8>) {
    let fetch = |Source { window, .. }: &Source| {
        let (mut from, mut records, mut at) = (window.from, Vec::new(), 10);
        for record in &all[window.stream.rank.0 as usize - 1] {
            match (window.from..window.to).contains(&at) {
                true if Some(record.stamp) <= window.after => from += record.len,
                true if record.stamp <= window.until => records.push(*record),
                _ => {}
            }
            at += record.len;
        }
        let (once, records) = (window.stream.rank != RankId(3), records.into_iter().collect());
        Fetched { from, once, records, ..Fetched::default() }
    };
    let fetched: Vec<_> = range.sources.iter().map(fetch).collect();
    let (mut share, batch, layouts) =
        interleave(range, &fetched, (Epoch(4), 0), (limits, size, 20));
    let read = |&Slice { source, from, len }: &Slice| {
        (from..from + u64::from(len))
            .map(|at| (range.sources[source].holder.0 as u64 + 4 * at) as u8)
            .collect()
    };
    let bytes = layouts
        .iter()
        .flat_map(|it| it.assemble(&it.slices.iter().map(read).collect::<Vec<Bytes>>()));
    for it in &layouts {
        let staged_at = if it.once { Block::NOWHERE } else { 0 };
        share.blocks.push(Block { staged_at, ..block(it.offset, it.bytes() as u32) });
        let Source { holder, window, .. } = range.sources[it.slices[0].source];
        assert!(!it.once || (it.slices.len() == 1 && holder != RankId(3)));
        let (offset, stream, position) = (it.offset, window.stream, it.slices[0].from);
        share.unstaged.extend(it.once.then_some(Unstaged {
            offset,
            holder,
            stream,
            position,
            keeper: holder,
        }));
    }
    let large = fetched.iter().filter(|it| it.once).flat_map(|it| it.records.iter());
    let large: u64 = large.map(|it| it.len).filter(|len| *len >= 20).sum();
    assert_eq!(layouts.iter().filter(|it| it.once).map(Layout::bytes).sum::<u64>(), large);
    assert!(layouts.iter().all(|it| it.offset / size == (it.offset + it.bytes() - 1) / size));
    let sources = |it: &Layout| it.slices.iter().map(|it| it.source).collect::<BTreeSet<_>>();
    assert!(layouts.iter().all(|it| sources(it).len() == it.slices.len()), "one read for each");
    let origins = batch
        .records()
        .map(|it| batch.origins[batch.authors[it.unwrap().author as usize].origin as usize].rank);
    assert_eq!(origins.collect::<BTreeSet<_>>().len(), batch.authors.len());
    share.rows = (!layouts.is_empty()).then(|| Rows::Staged(block(0, 9)));
    (share, bytes.collect())
}

#[test]
fn shares_hold_every_byte_once_in_order_of_time_however_an_epoch_is_divided() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let has = [0; 3].map(|_| {
            (0..rng.i64(0..9)).map(|n| (n * 9 + rng.i64(0..9), rng.u64(1..40))).collect::<Vec<_>>()
        });
        let (grain, builders) =
            (rng.u64(1..90), (1..=rng.u128(1..5)).map(RankId).collect::<Vec<_>>());
        let inputs = [1, 2, 3].map(|rank| input(rank, &has[rank as usize - 1], grain));
        let all = [1, 2, 3].map(|rank| records(rank, &has[rank as usize - 1]));
        let (mut proposed, mut file, size) =
            (Proposed::after(&state(3), &[]), Vec::new(), rng.u64(1..90));
        for (_, range, members) in
            divide(&inputs, 100, &builders, NO_LIMIT, (rng.u64(1..90), grain)).ranges
        {
            let (share, bytes) = build(&range, &all, NO_LIMIT, size);
            assert!(proposed.append(&members, share));
            file.extend(bytes);
        }
        let mut expected = Vec::new();
        for (rank, has) in (1..).zip(&has) {
            let times = has.iter().flat_map(|&(time, len)| (0..len).map(move |_| time));
            expected.extend(times.zip(10u64..).map(|(time, at)| (time, rank, at)));
        }
        expected.sort();
        assert!(
            file.iter().copied().eq(expected.iter().map(|(_, rank, at)| (rank + 4 * at) as u8))
        );
        let (frame, _) =
            proposed.frame(vec![block(0, 9); proposed.rows.len()], RankId(1), vec![RankId(1)]);
        assert_eq!(check(&self::frame(state(3), Work::None), true, &frame, false), Ok(()));
        assert!(frame.members_before().is_none_or(|members| members == state(3).members));
    }
}

#[test]
fn a_builder_stops_at_its_limit_and_marks_what_is_late() {
    let has = [(1, 5), (2, 5), (3, 5)];
    let inputs = [Input { late_before: Stamp(2), ..input(1, &has, 99) }];
    let range = &divide(&inputs, 100, &[RankId(1)], NO_LIMIT, (99, 99)).ranges[0].1;
    let fetched = [Fetched {
        from: 10,
        records: records(1, &has).into_iter().collect(),
        ..Fetched::default()
    }];
    for limits in [Limits { bytes: 10, ..NO_LIMIT }, Limits { records: 2, ..NO_LIMIT }] {
        let (share, batch, _) = interleave(range, &fetched, (Epoch(4), 0), (limits, 99, 99));
        assert_eq!(
            (&share.spans[..], share.newest, share.left_out),
            (&[(10, 10)][..], Some(Stamp(2)), Some(Stamp(3)))
        );
        assert!(batch.authors.iter().map(|author| author.late).eq([true, false]));
    }
}

#[test]
fn a_cut_keeps_the_silent_and_drops_the_closed_the_departed_and_silent_newcomers() {
    let mut before = state(5);
    before.members[0].missed = true;
    let mut proposed = Proposed::after(&before, &[1, 2, 4].map(RankId));
    let joins = [(stream(1), 1), (stream(5), 6), (stream(7), 7), (stream(8), 8), (stream(9), 6)];
    let resumed = proposed.join(&joins.map(|(stream, from)| (stream, RankId(from))));
    let answer = |(rank, standing)| {
        let Input { clock, until, summary, .. } = input(rank, &[], 1);
        (
            RankId(rank),
            Heard {
                clock,
                until,
                streams: vec![Summary { standing, from: 12, ..summary }],
                quiet: rank == 1,
                withheld: (rank == 8).then_some(Hindrance::Slow),
            },
        )
    };
    let heard = BTreeMap::from(
        [(1, Standing::Open), (3, Standing::Closed), (6, Standing::Open), (8, Standing::Idle)]
            .map(answer),
    );
    let inputs = proposed.hear(heard, (5, &resumed), |rank| rank == RankId(4), Stamp(9));
    let members = proposed.state.members.iter().map(|it| (it.stream.rank.0, it.holder.0, it.mark));
    assert!(members.eq([(1, 1, 12), (2, 2, 10), (5, 6, 10), (8, 8, 12)]));
    assert!(
        inputs.iter().map(|it| (it.member, it.late_before)).eq([(0, Stamp(9)), (3, Stamp::MIN)])
    );
    assert_eq!(proposed.state.unconfirmed, [Unconfirmed { rank: RankId(2), epoch: Epoch(3) }]);
    assert_eq!(proposed.progress.withheld, Some((RankId(8), Hindrance::Slow)));
    proposed.void_absent(&inputs, |clock| Moment { clock, stamp: Stamp(0) });
    assert!(
        proposed.state.members.iter().map(|it| it.voided.is_some()).eq([false, true, true, false])
    );
}

#[test]
fn a_writer_stays_unconfirmed_from_its_latest_epoch_and_only_its_own_rank_adds_a_stream() {
    let writer = |rank, epoch| Unconfirmed { rank: RankId(rank), epoch: Epoch(epoch) };
    let before = State { unconfirmed: vec![writer(1, 1), writer(2, 1)], ..state(1) };
    let mut proposed = Proposed::after(&before, &[RankId(2)]);
    assert_eq!(proposed.state.unconfirmed, [writer(1, 1), writer(2, 3)]);
    assert!(proposed.join(&[(stream(5), RankId(6))]).is_empty());
    assert_eq!(proposed.state.members, before.members);
}

#[test]
fn every_record_of_a_recovered_stream_is_late() {
    let mut proposed = Proposed::after(&state(1), &[]);
    (proposed.state.members[0].holder, proposed.state.members[0].missed) = (RankId(6), true);
    let Input { clock, until, summary, .. } = input(1, &[(1, 5)], 9);
    let heard =
        [(RankId(6), Heard { clock, until, streams: vec![summary], quiet: true, withheld: None })];
    let inputs = proposed.hear(heard.into(), (1, &BTreeMap::new()), |_| false, Stamp(9));
    assert_eq!(inputs[0].late_before, Stamp::MAX);
}

#[test]
fn a_partial_epoch_is_complete_only_to_a_clock_error_before_what_it_left_out() {
    let mut proposed = Proposed::after(&state(1), &[]);
    let clock = Estimate::measure(Stamp(0), Stamp(10), Stamp(20));
    proposed.progress.complete_to = Stamp::MAX;
    proposed.account(&[Input { clock, ..input(1, &[], 9) }], Some(Stamp(100)));
    assert_eq!(proposed.progress.complete_to, Stamp(89));
}

#[test]
fn an_append_has_its_latest_date_unless_a_record_is_late_or_undated() {
    let date = |second: &[(i64, u64)], date: Option<i64>, late_before| {
        let mut inputs = [input(1, &[(1, 5)], 9), Input { late_before, ..input(2, second, 9) }];
        (inputs[0].summary.date, inputs[1].summary.date) = (Some(Date(7)), date.map(Date));
        let mut proposed = Proposed { work: Work::Truncate, ..Proposed::after(&state(2), &[]) };
        proposed.account(&inputs, None);
        proposed.date.map(|date| date.0)
    };
    assert_eq!(date(&[(2, 5)], Some(8), Stamp::MIN), Some(8));
    assert_eq!(date(&[], Some(8), Stamp::MIN), Some(7));
    assert_eq!([date(&[(2, 5)], None, Stamp::MIN), date(&[(2, 5)], Some(8), Stamp(3))], [None; 2]);
}

#[test]
fn a_truncation_is_indexed_and_leaves_what_it_does_not_cut() {
    let mut proposed = Proposed::after(&state(1), &[]);
    proposed.truncate(5);
    let entry = Rows::Inline(Entry::Truncate { len: 5 }.encode().into());
    assert_eq!((proposed.state.indexed, proposed.rows), (true, vec![entry]));
}

#[test]
fn a_member_is_missed_from_the_first_append_without_it_until_it_has_caught_up() {
    let mut proposed = Proposed::after(&state(4), &[]);
    proposed.state.members[..2].iter_mut().for_each(|member| member.missed = true);
    let inputs = [input(1, &[(1, 5)], 9), input(2, &[(2, 5)], 9), input(3, &[(2, 5)], 9)];
    let share = Share {
        spans: vec![(10, 5)],
        blocks: vec![block(100, 5)],
        rows: Some(Rows::Staged(block(0, 9))),
        ..Share::default()
    };
    assert!(proposed.append(&[0], share.clone()));
    proposed.progress.complete_to = Stamp(9);
    proposed.account(&inputs, Some(Stamp(2)));
    assert!(
        proposed.state.members.iter().map(|member| member.missed).eq([false, true, false, true])
    );
    assert_eq!((proposed.partial, proposed.progress.complete_to), (true, Stamp(1)));
    assert!(!proposed.append(&[1], share.clone()), "it overlaps in the file");
    assert!(
        !proposed.append(&[0], Share { blocks: vec![block(110, 5)], ..share }),
        "it overlaps in the stream"
    );
}

#[test]
fn the_head_says_how_much_is_whole_and_entries_follow_the_index() {
    let mut proposed = Proposed::after(&state(1), &[]);
    let phase = |proposed: &Proposed| {
        proposed.frame(vec![block(0, 9); proposed.rows.len()], RankId(1), Vec::new()).1
    };
    assert_eq!(
        (proposed.changes(&state(1)), proposed.changes(&state(2)), phase(&proposed)),
        (false, true, Phase::Done)
    );
    proposed.add_rows(Rows::Inline("ab".into()));
    proposed.add_rows(Rows::Inline("c".into()));
    assert_eq!(
        (proposed.changes(&state(1)), &proposed.rows[..]),
        (true, &[Rows::Inline("abc".into())][..])
    );
    assert_eq!((proposed.index_end(), phase(&proposed)), (53, Phase::Writing { written: 100 }));
    proposed.truncate(0);
    assert_eq!((proposed.state.indexed, phase(&proposed)), (false, Phase::Writing { written: 0 }));
    proposed.append(
        &[],
        Share {
            blocks: vec![block(0, 5)],
            rows: Some(Rows::Staged(block(0, 9))),
            ..Share::default()
        },
    );
    assert_eq!(phase(&proposed), Phase::Writing { written: 0 });
}

#[test]
fn recovery_never_truncates_in_place_under_another_writer() {
    let (writing, append) = (Phase::Writing { written: 0 }, Work::Append(vec![block(0, 1)]));
    let row = |work| {
        [Writers::Untold, Writers::Alone, Writers::Others]
            .map(|writers| recover(writing, writers, work))
    };
    assert_eq!(row(&append), [Step::Delegate, Step::Write, Step::Repeat]);
    assert_eq!(row(&Work::Truncate), [Step::Acknowledge, Step::Write, Step::Move]);
    assert_eq!(row(&Work::Move { old: PIN }), [Step::Acknowledge, Step::Write, Step::Repeat]);
    assert_eq!(recover(Phase::Done, Writers::Others, &append), Step::Nothing);
}

fn frame(state: State, work: Work) -> Frame {
    Frame { state, parent: RankId(1), work, index: None, writers: vec![RankId(1)] }
}

#[test]
fn each_rule_refuses_the_frame_that_breaks_it() {
    let before = frame(state(1), Work::Append(vec![block(90, 10)]));
    // The rule that an append of 5 bytes breaks once it is changed, or "".
    let broken = |finished, truncates, change: fn(&mut Frame)| {
        let mut after = frame(
            State { epoch: Epoch(4), len: 105, ..state(1) },
            Work::Append(vec![block(100, 5)]),
        );
        after.state.members[0].mark = 15;
        change(&mut after);
        check(&before, finished, &after, truncates).err().unwrap_or_default()
    };
    fn to(frame: &mut Frame, len: u64, work: Work) {
        (frame.state.len, frame.work) = (len, work);
    }
    fn under_writer(frame: &mut Frame, len: u64, work: Work) {
        frame.state.unconfirmed.push(Unconfirmed { rank: RankId(2), epoch: Epoch(3) });
        to(frame, len, work);
    }
    type Case = (bool, bool, fn(&mut Frame), &'static str);
    let cases: [Case; 21] = [
        (true, false, |_| (), ""),
        (true, false, |it| it.state.epoch = Epoch(3), "epochs rise"),
        (true, false, |it| it.state.id = FileId(2), "epochs rise"),
        (true, false, |it| (it.state.pin, it.work) = (None, Work::None), "a file in use"),
        (true, false, |it| (it.state.pin, it.state.members) = (None, Vec::new()), "a file in use"),
        (
            true,
            false,
            |it| (it.state.inode, it.state.pin) = (8, Some(Pin { inode: 8, ..PIN })),
            "only a move",
        ),
        (true, false, |it| it.state.members[0].mark = 9, "marks only"),
        (true, false, |it| it.state.members[0].mark = 14, "marks pass"),
        (true, false, |it| (it.state.members[0].mark, it.state.edits) = (10, vec![EditId(1)]), ""),
        (true, false, |it| it.state.len = 106, "blocks tile"),
        (true, false, |it| it.index = Some(block(50, 9)), "entries tile"),
        (true, false, |it| it.state.index_len = 49, "the index only"),
        (true, false, |it| it.writers.clear(), "builders are"),
        (true, false, |it| to(it, 99, Work::Truncate), "the length falls"),
        (true, true, |it| under_writer(it, 99, Work::None), "no offset"),
        (true, false, |it| under_writer(it, 100, Work::Overwrite(block(0, 1))), "no offset"),
        (false, false, |it| under_writer(it, 100, Work::Append(vec![block(90, 10)])), ""),
        (false, false, |it| to(it, 100, Work::Move { old: PIN }), "unfinished"),
        (false, true, |it| to(it, 91, Work::Truncate), "unfinished"),
        (false, false, |it| to(it, 90, Work::Truncate), "unfinished"),
        (false, true, |it| to(it, 90, Work::Truncate), ""),
    ];
    for (number, (finished, truncates, change, rule)) in cases.into_iter().enumerate() {
        let broken = broken(finished, truncates, change);
        assert!(
            broken.starts_with(rule) && broken.is_empty() == rule.is_empty(),
            "case {number}: {broken:?}"
        );
    }
    let moved = frame(State { epoch: Epoch(4), ..state(1) }, Work::Move { old: PIN });
    assert_eq!(check(&frame(state(1), Work::Truncate), false, &moved, false), Ok(()));
    let overwrite = frame(state(1), Work::Overwrite(block(90, 10)));
    let cut = |len| frame(State { epoch: Epoch(4), len, ..state(1) }, Work::Truncate);
    assert_eq!(
        [90, 91].map(|len| check(&overwrite, false, &cut(len), true).is_ok()),
        [true, false]
    );
}

#[test]
fn packed_records_come_back_as_they_were() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut record = |_| RecordInfo {
        stamp: Stamp(rng.i64(..) >> rng.u32(0..64)),
        len: rng.u64(..) >> rng.u32(1..64),
        crc: rng.u32(..),
        writer: Writer {
            pid: rng.u32(0..2),
            task: [None, Some(0), Some(u32::MAX)][rng.usize(..3)],
            job: [None, Some(u32::MAX)][rng.usize(..2)],
        },
    };
    let records: Vec<_> = (0..1000).map(&mut record).collect();
    assert!(records.iter().copied().collect::<Packed>().iter().eq(records));
}

#[test]
fn only_a_move_of_an_unfinished_unstaged_append_takes_marks_back() {
    let mut proposed = Proposed::after(&state(2), &[]);
    let holder = RankId(2);
    let unstaged =
        Unstaged { offset: 100, holder, stream: stream(2), position: 10, keeper: holder };
    let share = Share {
        spans: vec![(10, 5)],
        blocks: vec![Block { staged_at: Block::NOWHERE, ..block(100, 5) }],
        unstaged: vec![unstaged],
        rows: Some(Rows::Staged(block(0, 9))),
        ..Share::default()
    };
    assert!(proposed.append(&[1], share));
    let frame_of = |it: &Proposed| it.frame(vec![block(0, 9)], RankId(1), vec![RankId(1)]).0;
    let (first, append) = (frame(state(2), Work::None), frame_of(&proposed));
    assert_eq!(check(&first, true, &append, false), Ok(()));
    let spoilt = |spoil: fn(&mut Vec<Unstaged>, &mut Vec<Member>)| {
        let mut frame = append.clone();
        let Work::AppendOnce { unstaged, before, .. } = &mut frame.work else {
            panic!("{frame:?}")
        };
        spoil(unstaged, before);
        check(&first, true, &frame, false).unwrap_err()
    };
    assert_eq!(spoilt(|unstaged, _| unstaged.clear()), "each block's bytes are somewhere");
    assert_eq!(spoilt(|_, before| before[0].mark = 9), "unstaged bytes can be given back");

    for (size, len) in [(105, 100), (40, 40)] {
        let mut undo = Proposed::after(&append.state, &[]);
        undo.undo(&append, size);
        assert_eq!((undo.state.len, &undo.state.members), (len, &state(2).members));
        assert_eq!(check(&append, false, &frame_of(&undo), true), Err("marks only rise"));
        undo.work = Work::Move { old: PIN };
        assert_eq!(check(&append, false, &frame_of(&undo), true), Ok(()));
        assert_eq!(check(&append, true, &frame_of(&undo), true), Err("marks only rise"));
    }
}
