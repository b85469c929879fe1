//! Divides a planned epoch among aggregators, stripe by stripe, and their stripes into blocks.

use super::message::{BlockPlan, Slice};
use super::plan::{Input, Plan};
use crate::RankId;

/// Stripes that are smaller than this part of a block go to aggregators in runs, wherever their bytes are.
const LEAST_PART: u64 = 4;

#[derive(Clone, Copy)]
pub struct Grid {
    pub stripe: u64,
    /// No block crosses a multiple of this.
    pub block: u64,
}

/// Bytes of one input that lie end to end, within one stripe and one block.
struct Piece {
    source: usize,
    offset: u64,
    len: u64,
    /// Counted from the epoch's first.
    stripe: usize,
}

fn for_each_piece(plan: &Plan, grid: Grid, mut visit: impl FnMut(Piece)) {
    let mut offset = plan.batch.summary.offset;
    let (first, mut stripe, mut boundary) = (offset / grid.stripe, 0, offset);
    for &(source, len) in &plan.runs {
        let end = offset + len;
        while offset < end {
            if offset == boundary {
                let next = |unit: u64| (offset + 1).next_multiple_of(unit);
                boundary = next(grid.stripe).min(next(grid.block));
                stripe = (offset / grid.stripe - first) as usize;
            }
            let len = end.min(boundary) - offset;
            visit(Piece { source, offset, len, stripe });
            offset += len;
        }
    }
}

/// Chooses each stripe's aggregator. One that holds most of a stripe saves sending it, and may for that
/// take half as much again as its fair share. The other stripes are dealt out in runs.
fn deal(plan: &Plan, inputs: &[Input], aggregators: &[RankId], grid: Grid) -> Vec<usize> {
    let summary = &plan.batch.summary;
    let end = summary.offset + summary.len;
    let stripes = (end.div_ceil(grid.stripe) - summary.offset / grid.stripe) as usize;
    let count = aggregators.len().min(stripes);
    let (mut chosen, mut loads) = (vec![None; stripes], vec![0; count]);
    if count > 1 && grid.stripe * LEAST_PART >= grid.block {
        let place = |input: &Input| aggregators[..count].iter().position(|r| *r == input.holder);
        let (places, mut held): (Vec<_>, _) =
            (inputs.iter().map(place).collect(), vec![0; stripes * count]);
        for_each_piece(plan, grid, |Piece { source, len, stripe, .. }| {
            if let Some(place) = places[source] {
                held[stripe * count + place] += len;
            }
        });
        let most = (stripes * 3 / 2).div_ceil(count).min(stripes - 1);
        for (chosen, held) in chosen.iter_mut().zip(held.chunks(count)) {
            *chosen = (0..count).find(|n| held[*n] > grid.stripe / 2 && loads[*n] < most);
            chosen.inspect(|place| loads[*place] += 1);
        }
    }
    let mut next = 0;
    let mut in_turn = || {
        while loads[next] >= (next + 1) * stripes / count - next * stripes / count {
            next += 1;
        }
        loads[next] += 1;
        next
    };
    chosen.into_iter().map(|chosen| chosen.unwrap_or_else(&mut in_turn)).collect()
}

/// The blocks of each aggregator that has any.
pub fn divide(
    plan: &Plan,
    inputs: &[Input],
    aggregators: &[RankId],
    grid: Grid,
) -> Vec<(RankId, Vec<BlockPlan>)> {
    let dealt = deal(plan, inputs, aggregators, grid);
    let mut shares: Vec<_> = aggregators.iter().map(|rank| (*rank, Vec::new())).collect();
    let mut positions: Vec<u64> = inputs.iter().map(|input| input.described.from).collect();
    // For each input: the offset of the last block that it was in, and its place in that one's `sources`.
    let mut slots = vec![None; inputs.len()];
    let (mut current, mut block_end) = (usize::MAX, 0);
    for_each_piece(plan, grid, |Piece { source, offset, len, stripe }| {
        let blocks = &mut shares[dealt[stripe]].1;
        if std::mem::replace(&mut current, dealt[stripe]) != current || offset == block_end {
            blocks.push(BlockPlan { offset, sources: Vec::new(), runs: Vec::new() });
            block_end = (offset + 1).next_multiple_of(grid.block);
        }
        let block = blocks.last_mut().expect("a share starts with a block");
        let slot = match slots[source] {
            Some((of, slot)) if of == block.offset => slot,
            _ => {
                let Input { holder, described, .. } = &inputs[source];
                let (holder, stream, from) = (*holder, described.stream, positions[source]);
                block.sources.push(Slice { holder, stream, from, len: 0 });
                slots[source].insert((block.offset, block.sources.len() as u32 - 1)).1
            }
        };
        block.sources[slot as usize].len += len as u32;
        match block.runs.last_mut().filter(|(last, _)| *last == slot) {
            Some((_, run)) => *run += len as u32,
            None => block.runs.push((slot, len as u32)),
        }
        positions[source] += len;
    });
    shares.retain(|(_, blocks)| !blocks.is_empty());
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Epoch;
    use crate::protocol::plan::merge;
    use crate::protocol::plan::tests::{NO_LIMIT, input};

    fn ranks(count: u128) -> Vec<RankId> {
        (1..=count).map(RankId).collect()
    }

    #[test]
    fn shares_change_only_at_stripes_and_cover_every_byte_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut records =
                || (0..rng.i64(1..9)).map(|time| (time * 3, rng.u64(1..200))).collect::<Vec<_>>();
            let inputs = [input(1, 0, &records(), None), input(2, 0, &records(), None)];
            let (start, grid) =
                (rng.u64(0..500), Grid { stripe: rng.u64(1..90), block: rng.u64(1..90) });
            let plan = merge(&inputs, NO_LIMIT, Epoch(1), start, 0);
            let shares = divide(&plan, &inputs, &ranks(rng.u128(1..6)), grid);
            let mut blocks: Vec<_> = (shares.iter())
                .flat_map(|(rank, blocks)| blocks.iter().map(move |block| (rank, block)))
                .collect();
            blocks.sort_by_key(|(_, block)| block.offset);
            let (mut offset, mut positions, mut last) = (start, [1000, 1000], blocks[0].0);
            for (rank, block) in blocks {
                assert_eq!(block.offset, offset);
                assert!(std::mem::replace(&mut last, rank) == rank || offset % grid.stripe == 0);
                for slice in &block.sources {
                    let position = &mut positions[slice.holder.0 as usize - 1];
                    assert_eq!(slice.from, *position);
                    *position += u64::from(slice.len);
                }
                offset += block.runs.iter().map(|(_, len)| u64::from(*len)).sum::<u64>();
                assert!(offset - block.offset <= grid.block);
            }
            assert_eq!(positions.map(|position| position - 1000)[..], plan.taken);
            assert_eq!(offset - start, plan.taken.iter().sum::<u64>());
        }
    }

    fn dealt(inputs: &[Input]) -> Vec<usize> {
        let plan = merge(inputs, NO_LIMIT, Epoch(1), 0, 0);
        deal(&plan, inputs, &ranks(2), Grid { stripe: 10, block: 40 })
    }

    #[test]
    fn a_stripe_goes_to_the_rank_that_holds_it() {
        let inputs =
            [input(1, 0, &[(2, 10), (4, 10)], None), input(2, 0, &[(1, 10), (3, 10)], None)];
        assert_eq!(dealt(&inputs), [1, 0, 1, 0]);
    }

    #[test]
    fn a_lone_writer_still_shares_the_work() {
        assert_eq!(dealt(&[input(1, 0, &[(1, 80)], None)]), [0, 0, 0, 0, 0, 0, 1, 1]);
    }
}
