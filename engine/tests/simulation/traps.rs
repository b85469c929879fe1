//! Lets a story stop a rank at a chosen operation, for as long as it likes.

use futures::channel::oneshot;
use plaitfs_engine::backing::Op;
use plaitfs_engine::protocol::Event;
use rustix::io::Errno;

use crate::daemon::Sim;
use crate::world::{Step, World};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// Its names are resolved, and it has yet to reach the server.
    Before,
    /// It has taken effect, and its rank has yet to hear.
    After,
}

pub struct Trap {
    node: usize,
    when: When,
    chosen: Box<dyn Fn(&Op) -> bool>,
    sprung: oneshot::Sender<Caught>,
}

/// An operation that goes no further until it is released.
pub struct Caught(usize, Step);

impl Caught {
    pub fn release(self, sim: &Sim) {
        sim.world().schedule(0, Some(self.0), self.1);
    }

    /// Releases one that has taken effect, and yet reports this error.
    pub fn fail(self, sim: &Sim, errno: Errno) {
        let Step::Event(Event::Performed { id, .. }) = self.1 else {
            panic!("it was caught before")
        };
        Self(self.0, Step::Event(Event::Performed { id, result: Err(errno.into()) })).release(sim);
    }
}

impl Sim {
    /// Catches the first operation of a node whose description has all of `words`. It is set at once.
    pub fn trap(
        &self,
        node: usize,
        when: When,
        words: &'static [&'static str],
    ) -> impl Future<Output = Caught> + use<> {
        let (sprung, caught) = oneshot::channel();
        let chosen = Box::new(|op: &Op| words.iter().all(|word| op.to_string().contains(word)));
        self.world().traps.push(Trap { node, when, chosen, sprung });
        async { caught.await.expect("the world keeps its traps") }
    }
}

impl World {
    /// Gives the step back, unless a trap takes it.
    pub fn pass_traps(&mut self, daemon: usize, when: When, op: &Op, step: Step) -> Option<Step> {
        let node = self.daemons[daemon].node;
        let fits = |trap: &Trap| trap.node == node && trap.when == when && (trap.chosen)(op);
        let Some(number) = self.traps.iter().position(fits) else { return Some(step) };
        let _ = self.traps.remove(number).sprung.send(Caught(daemon, step));
        None
    }
}
