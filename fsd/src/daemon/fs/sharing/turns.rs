//! Takers on one rank would only spoil each other's moves of a pointer. So they take turns, and the one
//! whose turn it is takes for those that wait, with the same rename and the same sync.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};

use parking_lot::Mutex;
use plaitfs_client::wire::Span;
use plaitfs_client::{self as client, Amount};
use plaitfs_engine::pointer::Pointer;
use plaitfs_engine::{FileKey, Result};

use crate::fs::waits::POLL;

pub type Taken = (Span, Vec<u8>);

#[derive(Clone, Copy)]
pub struct Wish {
    pub pointer: Pointer,
    pub amount: Amount,
    pub through: Option<client::View>,
}

pub struct Waiter {
    pub wish: Wish,
    number: u64,
    /// None says that it is this one's turn.
    call: SyncSender<Option<Result<Taken>>>,
}

/// A file is here while it is some taker's turn. Each waiter is a request's thread, which bounds them.
#[derive(Default)]
pub struct Turns {
    waiting: Mutex<BTreeMap<FileKey, VecDeque<Waiter>>>,
    numbers: AtomicU64,
}

pub enum Called<'a> {
    ToTake(Turn<'a>),
    Served(Taken),
}

pub struct Turn<'a> {
    turns: &'a Turns,
    key: FileKey,
    /// The waiters that this turn may serve, and that can no longer leave.
    pub party: VecDeque<Waiter>,
}

impl Turns {
    /// `go_on` fails if the caller should stop waiting.
    pub fn wait(&self, wish: Wish, go_on: impl Fn() -> Result<()>) -> Result<Called<'_>> {
        let (key, number) = (wish.pointer.key, self.numbers.fetch_add(1, Relaxed));
        let turn = || Called::ToTake(Turn { turns: self, key, party: VecDeque::new() });
        let (call, called) = sync_channel(1);
        {
            let mut waiting = self.waiting.lock();
            let Some(line) = waiting.get_mut(&key) else {
                waiting.insert(key, VecDeque::new());
                return Ok(turn());
            };
            line.push_back(Waiter { wish, number, call });
        }
        loop {
            if let Ok(served) = called.recv_timeout(POLL) {
                return served.map_or_else(|| Ok(turn()), |taken| taken.map(Called::Served));
            }
            if let Err(error) = go_on()
                && let Some(line) = self.waiting.lock().get_mut(&key)
                && let Some(at) = line.iter().position(|waiter| waiter.number == number)
            {
                line.remove(at);
                return Err(error);
            }
        }
    }
}

impl Turn<'_> {
    /// Adds all that wait now to the party.
    pub fn gather(&mut self) {
        self.party.extend(self.turns.waiting.lock().entry(self.key).or_default().drain(..));
    }

    /// Answers the first of the party.
    pub fn serve(&mut self, taken: Result<Taken>) {
        self.party.pop_front().map(|waiter| waiter.call.send(Some(taken)));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut waiting = self.turns.waiting.lock();
        self.party.extend(waiting.remove(&self.key).unwrap_or_default());
        if let Some(next) = self.party.pop_front() {
            waiting.insert(self.key, std::mem::take(&mut self.party));
            let _ = next.call.send(None);
        }
    }
}
