//! Skims an index for a survey: checks every entry, and sums up runs of batches without unpacking them.
//!
//! Threads skim a stretch each. One that starts in mid-entry searches for the next, and is believed only
//! if it has found the entry that the thread before it came to.

use std::ops::{Range, RangeInclusive};

use super::entries::Entries;
use super::window::ReadAt;
use crate::Result;
use crate::format::index::{Entry, Skimmed};

const STRETCH: u64 = 8 << 20;

/// Batches that lie end to end, both in the index and in the main file.
pub struct Run {
    pub bytes: Range<u64>,
    pub times: RangeInclusive<i64>,
    /// Where the last one is in the index.
    pub last: u64,
}

pub enum Outline {
    Batches(Run),
    Other(Box<Entry>),
}

struct Stretch {
    outlines: Vec<(Range<u64>, Outline)>,
    /// Where the first sound entry after the stretch starts, or else the end of the index.
    next: u64,
}

/// Outlines the entries that start in `starts`, with runs of about `run_len` bytes at most.
fn skim(index: &dyn ReadAt, starts: Range<u64>, len: u64, run_len: u64) -> Result<Stretch> {
    let (mut entries, mut outlines) = (Entries::new(index, starts.start..len), Vec::new());
    while let Some((place, body)) = entries.next()? {
        if place.start >= starts.end {
            return Ok(Stretch { outlines, next: place.start });
        }
        let summary = match Entry::skim(body)? {
            Skimmed::Batch(summary, _) => summary,
            Skimmed::Other(entry) => {
                outlines.push((place, Outline::Other(entry)));
                continue;
            }
        };
        let (end, last) = (summary.offset.saturating_add(summary.len), place.start);
        match outlines.last_mut() {
            Some((places, Outline::Batches(run)))
                if (places.end, run.bytes.end) == (last, summary.offset)
                    && last - places.start < run_len =>
            {
                let first_time = summary.first_time.min(*run.times.start());
                run.times = first_time..=summary.last_time.max(*run.times.end());
                (places.end, run.bytes.end, run.last) = (place.end, end, last);
            }
            _ => {
                let times = summary.first_time..=summary.last_time;
                let run = Run { bytes: summary.offset..end, times, last };
                outlines.push((place, Outline::Batches(run)));
            }
        }
    }
    Ok(Stretch { outlines, next: len })
}

/// Visits, in order, the outlines of the sound entries in `rest`.
pub fn outline(
    index: &dyn ReadAt,
    rest: Range<u64>,
    run_len: u64,
    visit: impl FnMut(Range<u64>, Outline) -> Result<()>,
) -> Result<()> {
    let threads = if rest.end > rest.start + STRETCH { super::threads() as u64 } else { 1 };
    outline_by(index, rest, run_len, (threads, STRETCH), visit)
}

fn outline_by(
    index: &dyn ReadAt,
    mut rest: Range<u64>,
    run_len: u64,
    (threads, stretch): (u64, u64),
    mut visit: impl FnMut(Range<u64>, Outline) -> Result<()>,
) -> Result<()> {
    while !rest.is_empty() {
        let Range { start, end } = rest;
        let nth =
            move |n| skim(index, start + n * stretch..start + (n + 1) * stretch, end, run_len);
        let (first, later) = std::thread::scope(|scope| {
            let later: Vec<_> = (1..threads).map(|n| scope.spawn(move || nth(n))).collect();
            let joined = later.into_iter().map(|thread| thread.join().expect("it does not panic"));
            (nth(0), joined.collect::<Vec<_>>())
        });
        let guesses = later.into_iter().map_while(Result::ok);
        for (number, Stretch { outlines, next }) in [first?].into_iter().chain(guesses).enumerate()
        {
            if number > 0 && outlines.first().map_or(next, |(place, _)| place.start) != rest.start {
                break;
            }
            outlines.into_iter().try_for_each(|(place, outline)| visit(place, outline))?;
            rest.start = next;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::envelope::Enveloped;
    use crate::format::index::{BatchBuilder, Origin};
    use crate::{Epoch, RankId};

    fn places(index: &Vec<u8>, sharing: (u64, u64)) -> Vec<Range<u64>> {
        let mut places = Vec::new();
        let note = |place, _| {
            places.push(place);
            Ok(())
        };
        outline_by(index, 0..index.len() as u64, 0, sharing, note).unwrap();
        places
    }

    #[test]
    fn threads_find_what_one_would_despite_damage_and_entries_inside_entries() {
        let mut decoys = (0..).map(|len| Entry::Truncate { len }.encode());
        let host = decoys.find_map(|bytes| String::from_utf8(bytes).ok()).unwrap();
        let (mut index, mut sound) = (Vec::new(), Vec::new());
        for epoch in 0..40 {
            let origins = vec![Origin { rank: RankId(1), host: host.clone() }];
            let batch = BatchBuilder::new(Epoch(epoch), 0).finish(origins, Vec::new());
            let start = index.len() as u64;
            index.extend(Entry::Batch(batch).encode());
            if epoch % 7 == 3 {
                *index.last_mut().unwrap() ^= 1;
            } else {
                sound.push(start..index.len() as u64);
            }
        }
        assert_eq!(places(&index, (1, STRETCH)), sound);
        (1..200).step_by(7).for_each(|stretch| assert_eq!(places(&index, (3, stretch)), sound));
    }
}
