//! What must hold between a frame and the next. It is checked before every swap of the head, in every build.

use std::collections::BTreeMap;

use crate::format::frame::{Block, Frame, Member, Work};

/// Where blocks that lie end to end start, if they end at `end`.
fn tiled(blocks: impl DoubleEndedIterator<Item = Block>, end: u64) -> Option<u64> {
    blocks
        .rev()
        .try_fold(end, |end, it| (it.offset + u64::from(it.len) == end).then_some(it.offset))
}

/// Gives the rule that `after` breaks. It `truncates` if it tells the index that the file was cut short.
pub fn check(
    before: &Frame,
    finished: bool,
    after: &Frame,
    truncates: bool,
) -> Result<(), &'static str> {
    let (old, new, work) = (&before.state, &after.state, &after.work);
    let rule = |holds: bool, rule| if holds { Ok(()) } else { Err(rule) };
    rule(new.id == old.id && new.epoch == old.epoch.next(), "epochs rise by one")?;
    let needs_pin = *work != Work::None || !new.members.is_empty();
    rule(new.pin.map_or(!needs_pin, |pin| pin.inode == new.inode), "a file in use is pinned")?;
    let moves = matches!(work, Work::Move { .. });
    rule(new.inode == old.inode || moves, "only a move changes the inode")?;

    let undone = before.members_before().filter(|it| !finished && moves && *it == new.members);
    let marks: BTreeMap<_, _> =
        undone.as_ref().unwrap_or(&old.members).iter().map(|it| (it.stream, it.mark)).collect();
    let rises =
        new.members.iter().map(|it| it.mark.checked_sub(*marks.get(&it.stream).unwrap_or(&0)));
    let risen: u64 = rises.sum::<Option<_>>().ok_or("marks only rise")?;
    let blocks = work.appended().unwrap_or_default();
    let start = tiled(blocks.iter().copied(), new.len).ok_or("blocks tile the new range")?;
    let is_placed = |it: &Block| work.unstaged(it).is_some() == (it.staged_at == Block::NOWHERE);
    rule(blocks.iter().all(is_placed), "each block's bytes are somewhere")?;
    let total = |members: &[Member]| members.iter().map(|it| u128::from(it.mark)).sum::<u128>();
    let appended = u128::from(new.len - start);
    let can_undo = |members: Vec<_>| total(&members) + appended == total(&new.members);
    rule(after.members_before().is_none_or(can_undo), "unstaged bytes can be given back")?;
    tiled(after.entries(), new.index_len).ok_or("entries tile the index")?;
    rule(new.index_len >= old.index_len, "the index only grows")?;

    if !finished {
        let repeats = (*work == before.work || (before.work == Work::Truncate && moves))
            && new.len == old.len
            && after.entries().eq(before.entries());
        let cut_off = before.work.is_cut_off_at(new.len);
        rule(repeats || (truncates && cut_off), "unfinished work is repeated or cut off")?;
        if repeats {
            return Ok(());
        }
    }
    rule(start >= old.len || truncates, "the length falls only by truncation")?;
    rule(risen >= new.len - start || new.edits != old.edits, "marks pass what is appended")?;
    rule(
        blocks.iter().all(|it| after.writers.binary_search(&it.stager).is_ok()),
        "builders are named as writers",
    )?;
    let reuses_offsets = truncates || matches!(work, Work::Truncate | Work::Overwrite(_));
    rule(
        !reuses_offsets || new.unconfirmed.is_empty(),
        "no offset is given out under an unconfirmed writer",
    )
}
