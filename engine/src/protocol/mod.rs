//! The merge protocol: a state machine with no I/O and no clock of its own.
//!
//! A driver feeds a [`Rank`] [`Event`]s and carries out its [`Action`]s. Inside, each role is an `async`
//! function, so that its steps read in order; `runtime.rs` turns their waits into actions and timeouts.
//! The same events, in the same order, always give the same actions.
//!
//! Messages may be lost, doubled, delayed and reordered. Operations may finish in any order.

/// Runs a statement if a test has planted this bug. Without the feature, it expands to nothing.
macro_rules! if_planted {
    ($bug:ident, $statement:expr) => {
        #[cfg(feature = "planted-bugs")]
        if $crate::protocol::planted::PLANTED.get() == Some($crate::protocol::planted::Bug::$bug) {
            $statement;
        }
    };
}

mod aggregator;
mod calls;
mod clock;
mod commands;
mod editing;
#[cfg(test)]
mod fixtures;
mod health;
mod holds;
mod member;
mod merger;
mod message;
mod opening;
mod operations;
mod ordered;
mod origin;
mod owner;
mod petition;
mod plan;
#[cfg(feature = "planted-bugs")]
pub mod planted;
mod ranges;
mod route;
mod runtime;
mod shares;
mod stage;
mod status;
mod stripes;
mod tree;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::executor::LocalPool;

pub use self::commands::{Command, Edit, Outcome};
pub use self::message::Message;
pub use self::ordered::{Landing, PartStep, Seat, Want};
use self::runtime::{Runtime, Semaphore, Signal};
pub use self::status::{Counters, Incident, PeerStatus, Status};
pub use self::stripes::{Edition, STRIPE, StripeRead, TICK};
pub use self::tree::Tree;
use crate::backing::{Op, Output};
use crate::journal::{Host, Journal};
use crate::store::Disk;
use crate::{FileKey, RankId, Result, Stamp, StreamId};

/// The longest block, and so the most bytes of records in one message.
pub const MAX_BLOCK: u64 = 4 << 20;

/// How many files a rank runs an epoch for at once.
const MAX_ROUNDS: u64 = 32;

/// Memory for blocks on their way to or from the stage log.
const BUFFER_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Settings {
    pub interval: Duration,
    pub stripe: u64,
    pub aggregators: usize,
    /// How long a silent rank is waited for.
    pub deadline: Duration,
    /// How long a lone writer's records wait, and how long a rank stays with a file that it has closed.
    pub linger: Duration,
    /// An epoch ends with the record that reaches either of these.
    pub epoch_bytes: u64,
    pub epoch_records: usize,
    /// At most [`MAX_BLOCK`].
    pub block: u64,
}

impl From<&plaitfs_config::Merge> for Settings {
    fn from(merge: &plaitfs_config::Merge) -> Self {
        Self {
            interval: merge.interval,
            stripe: merge.stripe_size,
            aggregators: merge.aggregators,
            deadline: merge.deadline,
            linger: Duration::from_secs(5),
            epoch_bytes: (merge.stripe_size * merge.aggregators as u64).clamp(32 << 20, 256 << 20),
            epoch_records: 128 << 10,
            block: MAX_BLOCK,
        }
    }
}

#[derive(Debug)]
pub enum Event {
    /// Answered by one [`Action::Finished`] with the same `id`.
    Command {
        id: u64,
        command: Command,
    },
    Message {
        from: RankId,
        message: Message,
    },
    /// The result of an [`Action::Perform`].
    Performed {
        id: u64,
        result: Result<Output>,
    },
    /// The journal has called its waker.
    Journal,
    /// The time given by [`Rank::poll_timeout`] has come.
    Timeout,
}

#[derive(Debug)]
pub enum Action {
    Send {
        to: RankId,
        message: Message,
    },
    Perform {
        id: u64,
        op: Op,
    },
    Finished {
        id: u64,
        result: Result<Outcome>,
    },
    /// This rank has joined a file, or left it.
    Membership {
        key: FileKey,
        joined: bool,
    },
}

/// One incarnation's part in merging all the files of a backing.
pub struct Rank {
    tasks: LocalPool,
    core: Rc<Core>,
}

/// What the roles of a rank share. Each module adds the methods of its role.
struct Core {
    me: RankId,
    host: Host,
    settings: Settings,
    tree: Cell<Tree>,
    journal: Arc<Journal>,
    runtime: Runtime,
    calls: RefCell<calls::Calls>,
    health: health::Health,
    rolls: operations::Rolls,
    stage: Rc<stage::StageLog>,
    holds: holds::Holds,
    parts: ordered::Parts,
    hosting: ordered::Hosting,
    stripes: stripes::Stripes,
    members: RefCell<BTreeMap<(FileKey, StreamId), Rc<member::Membership>>>,
    desks: RefCell<BTreeMap<FileKey, Rc<owner::Desk>>>,
    /// The inodes that are being joined, which one handle does at a time.
    joining: RefCell<std::collections::BTreeSet<u64>>,
    /// Raised when something leaves `members`, `desks` or `joining`.
    vacated: Signal,
    rounds: Semaphore,
    buffers: Semaphore,
    /// When the next epoch that nobody is waiting for may start.
    next_background: Cell<Stamp>,
    /// The rank has merged its own records, and takes no more work from others.
    leaving: Cell<bool>,
    status: RefCell<Status>,
}

impl Rank {
    /// `seed` must differ between incarnations: file ids are drawn from it and from `me`.
    pub fn new(me: RankId, settings: Settings, journal: Arc<Journal>, seed: u64) -> Self {
        let tasks = LocalPool::new();
        let core = Core {
            me,
            host: journal.host(),
            settings,
            tree: Cell::default(),
            journal,
            runtime: Runtime::new(tasks.spawner(), seed),
            calls: RefCell::default(),
            health: Default::default(),
            rolls: Default::default(),
            stage: Rc::default(),
            holds: holds::Holds::default(),
            parts: Default::default(),
            hosting: Default::default(),
            stripes: Default::default(),
            members: RefCell::default(),
            desks: RefCell::default(),
            joining: RefCell::default(),
            vacated: Signal::default(),
            rounds: Semaphore::new(MAX_ROUNDS),
            buffers: Semaphore::new(BUFFER_BYTES),
            next_background: Cell::new(Stamp::MIN),
            leaving: Cell::new(false),
            status: RefCell::default(),
        };
        Self { tasks, core: Rc::new(core) }
    }

    /// Ranks need not agree on this.
    pub fn with_tree(self, tree: Tree) -> Self {
        self.core.tree.set(tree);
        self
    }

    /// `now` must be read after the event happened, on the clock that stamps the journal's records.
    pub fn handle(&mut self, now: Stamp, event: Event) {
        let core = &self.core;
        core.runtime.advance(now);
        match event {
            Event::Command { id, command } => core.spawn(move |core| async move {
                let result = core.obey(command).await;
                core.runtime.act(Action::Finished { id, result });
            }),
            Event::Message { from, message } => core.receive(from, message),
            Event::Performed { id, result } => core.runtime.performed(id, result),
            Event::Journal => core.wake_members(),
            Event::Timeout => {}
        }
        self.tasks.run_until_stalled();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.core.runtime.next_action()
    }

    pub fn poll_timeout(&self) -> Option<Stamp> {
        self.core.runtime.next_timeout()
    }

    pub fn status(&self, now: Stamp) -> Status {
        let core = &self.core;
        Status {
            peers: core.peer_status(now),
            sickness: core.sickness(now),
            ..core.status.borrow().clone()
        }
    }
}

impl Core {
    fn now(&self) -> Stamp {
        self.runtime.now()
    }

    fn grid(&self) -> shares::Grid {
        shares::Grid { stripe: self.settings.stripe, block: self.settings.block }
    }

    fn spawn<F: Future<Output = ()> + 'static>(self: &Rc<Self>, task: impl FnOnce(Rc<Self>) -> F) {
        self.runtime.spawn(task(self.clone()));
    }
}
