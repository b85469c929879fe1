//! Has ranks let go of the locks of files that are closed, which their kernels tell them late.
//!
//! The locks are the driver's. It works in *passes*, each of which serves all who asked before it began.

use std::rc::Rc;

use futures::future::join_all;
use rustix::io::Errno;

use crate::command::Outcome;
use crate::env::Env;
use crate::runtime::{Shared, Signal};
use crate::wire::Request;
use crate::{Error, RankId, Result, Stamp};

/// The number of the latest pass that has got so far.
#[derive(Clone, Copy, Default)]
struct Passes {
    wanted: u64,
    begun: u64,
    ended: u64,
}

pub struct Releases {
    env: Rc<Env>,
    passes: Shared<Passes>,
    changed: Signal,
}

fn late() -> Error {
    Error::new(Errno::TIMEDOUT, "the locks of closed files were not released within merge.deadline")
}

impl Releases {
    pub fn new(env: Rc<Env>) -> Self {
        Self { env, passes: Shared::default(), changed: Signal::default() }
    }

    /// Returns when each rank has made a pass, or a deadline after `since`.
    pub async fn ask(&self, ranks: Vec<RankId>, since: Stamp) -> Result<()> {
        let Env { runtime, settings, peers, .. } = &*self.env;
        let (outcome, answered) = (Shared::new(Err(late())), Signal::default());
        let (peers, result, signal) = (peers.clone(), outcome.clone(), answered.clone());
        // A call must run to its end.
        runtime.spawn(async move {
            let replies = join_all(ranks.iter().map(|to| peers.call(*to, Request::Release))).await;
            result.with(|result| *result = replies.into_iter().try_for_each(|it| it.map(drop)));
            signal.raise();
        });
        runtime.wait_until(since + settings.deadline, &answered).await;
        outcome.get()
    }

    pub async fn serve(&self) -> Result<()> {
        let Env { runtime, settings, .. } = &*self.env;
        let (pass, due) = (self.passes.get().begun + 1, runtime.now() + settings.deadline);
        self.passes.with(|passes| passes.wanted = pass);
        self.changed.raise();
        while self.passes.get().ended < pass {
            if !runtime.wait_until(due, &self.changed).await {
                return Err(late());
            }
        }
        Ok(())
    }

    /// Ends the driver's last pass, and returns when it is to begin another.
    pub async fn next_pass(&self) -> Outcome {
        self.passes.with(|passes| passes.ended = passes.begun);
        self.changed.raise();
        self.changed.until(|| self.passes.with(|passes| passes.wanted > passes.begun)).await;
        self.passes.with(|passes| passes.begun += 1);
        Outcome::Within(self.env.settings.deadline)
    }
}
