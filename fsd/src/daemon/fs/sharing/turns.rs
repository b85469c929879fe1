//! Takers on one rank would only spoil each other's moves of a pointer. So they take turns, and the one
//! whose turn it is takes for those that wait, with the same rename and the same sync.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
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
    /// Set once it wants to stop waiting. It also tells one waiter from another.
    weary: Arc<AtomicBool>,
    /// None says that it is this one's turn.
    call: SyncSender<Option<Result<Taken>>>,
}

/// A file is here while it is some taker's turn. Each waiter is a request's thread, which bounds them.
#[derive(Default)]
pub struct Turns {
    waiting: Mutex<BTreeMap<FileKey, VecDeque<Waiter>>>,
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
        let (key, weary) = (wish.pointer.key, Arc::new(AtomicBool::new(false)));
        let turn = || Called::ToTake(Turn { turns: self, key, party: VecDeque::new() });
        let (call, called) = sync_channel(1);
        {
            let mut waiting = self.waiting.lock();
            let Some(line) = waiting.get_mut(&key) else {
                waiting.insert(key, VecDeque::new());
                return Ok(turn());
            };
            line.push_back(Waiter { wish, weary: weary.clone(), call });
        }
        loop {
            if let Ok(served) = called.recv_timeout(POLL) {
                return served.map_or_else(|| Ok(turn()), |taken| taken.map(Called::Served));
            }
            if let Err(error) = go_on().inspect_err(|_| weary.store(true, Relaxed))
                && let Some(line) = self.waiting.lock().get_mut(&key)
                && let Some(at) = line.iter().position(|waiter| Arc::ptr_eq(&waiter.weary, &weary))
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

    /// Puts those that want to leave back in line, where they can. Nothing is then taken for the dead.
    pub fn excuse(&mut self) {
        let weary: VecDeque<_>;
        (weary, self.party) = self.party.drain(..).partition(|it| it.weary.load(Relaxed));
        self.turns.waiting.lock().entry(self.key).or_default().extend(weary);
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

#[test]
fn nothing_is_taken_for_a_waiter_that_has_been_killed() {
    let pointer =
        Pointer::of(1, plaitfs_engine::format::frame::Birth::Unknown, &Default::default());
    let (turns, killed) = (Turns::default(), AtomicBool::new(false));
    let wish = Wish { pointer, amount: Amount::Lines(1), through: None };
    let Ok(Called::ToTake(mut turn)) = turns.wait(wish, || Ok(())) else { panic!("it waits") };
    let go_on = || if killed.load(Relaxed) { Err(rustix::io::Errno::INTR.into()) } else { Ok(()) };
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| turns.wait(wish, go_on).is_err());
        while turn.party.is_empty() {
            turn.gather();
        }
        killed.store(true, Relaxed);
        while !turn.party[0].weary.load(Relaxed) {
            std::thread::yield_now();
        }
        turn.excuse();
        assert!(turn.party.is_empty() && waiter.join().unwrap());
    });
}
