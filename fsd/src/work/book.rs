//! Where each line stands, as the ledger's entries say. It does no I/O, so all who read as far agree.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use serde::Serialize;

use super::ledger::{Entry, Event, Turn};
use super::queue::{Key, Line};

#[derive(Clone, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Waiting,
    Running(String),
    Done,
    Failed(String),
}

#[derive(Default)]
struct Standing {
    phase: Phase,
    turns: u32,
    failures: u32,
    /// None for a line that the queue does not have now.
    index: Option<usize>,
}

/// A worker that holds lines.
pub struct Holder {
    pub lease: Duration,
    /// When it last wrote, by its own clock.
    pub wrote: i64,
    /// How long this reader has looked in vain for more.
    pub silence: Duration,
    lines: BTreeSet<Key>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub done: usize,
    pub running: usize,
    pub failed: usize,
    pub waiting: usize,
}

#[derive(Serialize)]
pub struct Failure {
    pub line: usize,
    pub text: String,
    pub tries: u32,
    pub how: String,
}

#[derive(Default)]
pub struct Book {
    /// A line that others gave up is waiting while it has failed less often than this.
    tries: u32,
    lines: Vec<Line>,
    standings: HashMap<Key, Standing>,
    holders: HashMap<String, Holder>,
    /// Failures and index: a retry waits for the untried, so a passing fault costs few tries.
    waiting: BTreeSet<(u32, usize)>,
    counts: Counts,
}

impl Book {
    pub fn new(tries: u32) -> Self {
        Self { tries, ..Self::default() }
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn set_lines(&mut self, lines: Vec<Line>) {
        for line in std::mem::take(&mut self.lines) {
            self.change(line.key, |standing| standing.index = None);
        }
        for (index, line) in lines.iter().enumerate() {
            self.change(line.key, |standing| standing.index = Some(index));
        }
        self.lines = lines;
    }

    /// Gives the turn, if the entry is a bid that has won it.
    pub fn apply(&mut self, Entry { time, worker, event, .. }: Entry) -> Option<Turn> {
        if let Some(holder) = self.holders.get_mut(&worker) {
            (holder.wrote, holder.silence) = (time, Duration::ZERO);
        }
        let mut end = |turn: Turn, failures, phase| {
            self.change(turn.line, |it| {
                if it.turns == turn.number + 1 && it.phase == Phase::Running(worker.clone()) {
                    (it.failures, it.phase) = (it.failures + failures, phase);
                }
            });
        };
        match event {
            Event::Alive => {}
            Event::Dropped { turn } => end(turn, 0, Phase::Waiting),
            Event::Failed { turn, last: false, .. } => end(turn, 1, Phase::Waiting),
            Event::Failed { turn, last: true, how } => end(turn, 1, Phase::Failed(how)),
            // Even from a worker that was taken for dead: its results are there.
            Event::Done { turn } => self.change(turn.line, |it| it.phase = Phase::Done),
            Event::Run { turn, lease_ms } => {
                let standing = self.standings.entry(turn.line).or_default();
                if standing.turns != turn.number || standing.phase == Phase::Done {
                    return None;
                }
                let phase = Phase::Running(worker.clone());
                self.change(turn.line, |it| (it.turns, it.phase) = (it.turns + 1, phase));
                let holder = self.holders.entry(worker).or_insert_with(|| Holder {
                    lease: Duration::from_millis(lease_ms),
                    wrote: time,
                    silence: Duration::ZERO,
                    lines: BTreeSet::new(),
                });
                holder.lines.insert(turn.line);
                return Some(turn);
            }
        }
        None
    }

    /// The one place where a standing changes, so that the tallies follow.
    fn change(&mut self, key: Key, change: impl FnOnce(&mut Standing)) {
        let Self { tries, standings, holders, waiting, counts, .. } = self;
        let standing = standings.entry(key).or_default();
        let mut tally = |it: &Standing, by: isize| {
            let Some(index) = it.index else { return };
            let count = match it.phase {
                Phase::Done => &mut counts.done,
                Phase::Running(_) => &mut counts.running,
                Phase::Failed(_) if it.failures >= *tries => &mut counts.failed,
                Phase::Failed(_) | Phase::Waiting => {
                    let place = (it.failures, index);
                    let _ = if by > 0 { waiting.insert(place) } else { waiting.remove(&place) };
                    &mut counts.waiting
                }
            };
            *count = count.wrapping_add_signed(by);
        };
        let before = standing.phase.clone();
        tally(standing, -1);
        change(standing);
        tally(standing, 1);
        if standing.phase != before
            && let Phase::Running(worker) = before
            && let Some(holder) = holders.get_mut(&worker)
            && holder.lines.remove(&key)
            && holder.lines.is_empty()
        {
            holders.remove(&worker);
        }
    }

    /// Time has passed in which this reader was looking.
    pub fn watched(&mut self, time: Duration) {
        self.holders.values_mut().for_each(|holder| holder.silence += time);
    }

    /// The lines of holders that `is_dead` picks.
    pub fn orphans(&self, is_dead: impl Fn(&str, &Holder) -> bool) -> impl Iterator<Item = Key> {
        let dead = self.holders.iter().filter(move |(name, holder)| is_dead(name, holder));
        dead.flat_map(|(_, holder)| holder.lines.iter().copied())
            .filter(|key| self.standings[key].index.is_some())
    }

    pub fn waiting(&self) -> impl Iterator<Item = Key> {
        self.waiting.iter().map(|(_, index)| self.lines[*index].key)
    }

    pub fn next_turn(&self, line: Key) -> Turn {
        Turn { line, number: self.standings[&line].turns }
    }

    /// The line, and how often it has failed.
    pub fn line(&self, key: Key) -> Option<(&Line, u32)> {
        let standing = self.standings.get(&key)?;
        Some((&self.lines[standing.index?], standing.failures))
    }

    pub fn failures(&self) -> impl Iterator<Item = Failure> {
        self.lines.iter().filter_map(|line| match &self.standings[&line.key] {
            Standing { phase: Phase::Failed(how), failures, .. } if *failures >= self.tries => {
                let text = String::from_utf8_lossy(&line.text).into_owned();
                Some(Failure { line: line.number, text, tries: *failures, how: how.clone() })
            }
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::work::queue::lines;

    fn book(tries: u32, text: &str) -> (Book, Turn) {
        let mut book = Book::new(tries);
        book.set_lines(lines(text.as_bytes()).unwrap());
        let first = book.next_turn(book.waiting().next().unwrap());
        (book, first)
    }

    fn bid(book: &mut Book, worker: &str, turn: Turn) -> bool {
        book.apply(Entry::new(worker, Event::Run { turn, lease_ms: 1000 })).is_some()
    }

    fn fail(book: &mut Book, worker: &str, turn: Turn, last: bool) {
        book.apply(Entry::new(worker, Event::Failed { turn, how: "badly".into(), last }));
    }

    #[test]
    fn the_first_bid_for_a_turn_wins_and_none_wins_a_line_that_is_done() {
        let (mut book, turn) = book(3, "x\ny\n");
        assert!(bid(&mut book, "a", turn) && !bid(&mut book, "b", turn));
        let next = book.next_turn(turn.line);
        book.apply(Entry::new("a", Event::Done { turn }));
        assert!(!bid(&mut book, "b", next));
        assert_eq!(book.counts(), Counts { done: 1, waiting: 1, ..Counts::default() });
    }

    #[test]
    fn a_worker_that_was_taken_for_dead_can_finish_a_line_but_not_fail_it() {
        let (mut book, turn) = book(1, "x\n");
        let orphans = |book: &Book| book.orphans(|_, it| it.silence > it.lease).count();
        bid(&mut book, "a", turn);
        book.watched(Duration::from_secs(2));
        assert_eq!(orphans(&book), 1);
        book.apply(Entry::new("a", Event::Alive));
        assert_eq!(orphans(&book), 0);
        book.watched(Duration::from_secs(2));
        assert!(bid(&mut book, "b", Turn { number: 1, ..turn }));
        fail(&mut book, "a", turn, true);
        assert_eq!((book.counts().running, orphans(&book)), (1, 0));
        book.apply(Entry::new("a", Event::Done { turn }));
        fail(&mut book, "b", Turn { number: 1, ..turn }, true);
        assert_eq!(book.counts(), Counts { done: 1, ..Counts::default() });
    }

    #[test]
    fn a_retry_comes_last_and_more_tries_revive_a_failed_line() {
        for (tries, failed) in [(1, 1), (2, 0)] {
            let (mut book, turn) = book(tries, "x\ny\n");
            bid(&mut book, "a", turn);
            fail(&mut book, "a", turn, true);
            assert_eq!((book.counts().failed, book.failures().count()), (failed, failed));
            assert_eq!(book.waiting().position(|key| key == turn.line), (failed == 0).then_some(1));
        }
    }
}
