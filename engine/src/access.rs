//! How a call on a main file is ordered with the appends of every rank: it goes straight to the backing,
//! merges first, or becomes an epoch. The daemon and the simulator both choose here.

use crate::Date;
use crate::command::{Command, Outcome};
use crate::format::listing::{Item, Listing};
use crate::journal::{Journal, Tally};
use crate::wire::{Ask, Purpose};

/// The `mtime` of a removed file whose records were dropped for lack of room. It has no state left, so
/// nothing else can tell a rank that still reads it.
pub const DROPPED: Date = Date(28_000_000_000);

/// How far a file's move to a fresh inode has got. A merge finishes it, even if the mover is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// The file's name is about to be replaced, and must not change until then.
    Due,
    /// The name is replaced, so it may change even if the merge fails, as on a full backing.
    Made,
}

/// The merge that must come before a call that has to see every append, if there may be any.
pub fn merge_first(listing: &Listing, reading: bool) -> Option<Command> {
    let file = listing.file().filter(|_| listing.is_active())?;
    Some(Command::Ask(file, Ask::Barrier(if reading { Purpose::Read } else { Purpose::Sync })))
}

/// What this rank knows of an active file's size. If other ranks may have more, also how to ask them.
pub fn size(journal: &Journal, listing: &Listing) -> (Tally, Option<Command>) {
    let Some((file, head)) = listing.file().zip(listing.head()).filter(|_| listing.is_active())
    else {
        return Default::default();
    };
    let (tally, whole) = journal.tally(file.key, &head).unwrap_or_default();
    (tally, (!whole).then_some(Command::Measure(file, head)))
}

/// Whether a tally's length is beyond what a listing from after it may show. A crash of the backing's
/// server can make an epoch unfinished again.
pub fn is_ahead(tally: &Tally, listing: &Listing) -> bool {
    tally.unmerged || listing.head().is_some_and(|head| !head.is_finished())
}

/// Nothing else writes to a file at rest, and the index can be told afterwards.
pub fn write_is_epoch(listing: &Listing) -> bool {
    listing.is_active()
}

/// Even at rest, the file's state has its length, and its index the records that are cut off.
pub fn truncation_is_epoch(listing: &Listing) -> bool {
    listing.head().is_some()
}

/// How much of a file of this length is indexed. A direct write there owes an `Edit::Overwritten`.
pub fn indexed_len(listing: &Listing, len: u64) -> u64 {
    if listing.head().is_some() { len } else { 0 }
}

/// Whether to believe an `Unmanaged` answer to an edit, and make it directly. An error of the backing
/// can look like the loss of a file's state, or of its last name.
pub fn is_unmanaged(before: &Listing, now: &Listing, named: bool) -> bool {
    now.file() != before.file() || !named
}

/// Opens a file for appending through the stream that this rank has. If not, `Command::Open` must join it.
pub fn reopen(journal: &Journal, listing: &Listing, len: u64) -> Option<Outcome> {
    let stream = journal.reopen(listing.key, &listing.head()?, len)?;
    Some(Outcome::Opened { key: listing.key, stream })
}

/// The move that a change of the file's names must first finish.
pub fn moving(listing: &Listing) -> Option<Move> {
    let has = |wanted: fn(&Item) -> bool| listing.items.iter().any(wanted);
    if has(|item| matches!(item, Item::Swap(_))) {
        return Some(Move::Due);
    }
    let unfinished = listing.head().is_some_and(|head| !head.is_finished());
    (unfinished && has(|item| matches!(item, Item::Old { .. }))).then_some(Move::Made)
}

/// What removes a file's state, once its last name has gone. The listing is from before that.
pub fn after_unlink(listing: &Listing) -> Option<Command> {
    listing.head().map(|_| Command::Unlinked(listing.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a state whose id is 32 of the `digit`.
    fn listing(digit: &str, phase: &str, others: &str) -> Listing {
        let names = format!("head.{0}.3.{0}.0.{phase} {others}", digit.repeat(32));
        Listing::parse(Default::default(), &Vec::from_iter(names.split(' ').map(String::from)))
    }

    #[test]
    fn the_more_state_a_file_has_the_less_is_done_directly() {
        for (file, merges_and_writes, truncates) in [
            (Listing::default(), false, false),
            (listing("1", "rest", ""), false, true),
            (listing("1", "done", "pin.7.1.0"), true, true),
        ] {
            assert_eq!(merge_first(&file, true).is_some(), merges_and_writes);
            assert_eq!(write_is_epoch(&file), merges_and_writes);
            assert_eq!(truncation_is_epoch(&file), truncates);
            assert_eq!(after_unlink(&file).is_some(), truncates);
            assert_eq!(indexed_len(&file, 9) == 9, truncates);
        }
    }

    #[test]
    fn a_named_file_that_keeps_its_state_is_never_unmanaged() {
        let before = listing("1", "rest", "");
        assert!(!is_unmanaged(&before, &listing("1", "done", "pin.7.1.0"), true));
        assert!(is_unmanaged(&before, &before, false));
        assert!(is_unmanaged(&before, &listing("2", "rest", ""), true));
    }

    #[test]
    fn a_move_lasts_until_its_epoch_is_finished() {
        assert_eq!(moving(&listing("1", "40", "swap.8.3.0 old.7.0")), Some(Move::Due));
        assert_eq!(moving(&listing("1", "40", "old.7.0")), Some(Move::Made));
        assert_eq!(moving(&listing("1", "done", "old.7.0")), None);
        assert_eq!(moving(&listing("1", "40", "pin.7.1.0")), None);
    }
}
