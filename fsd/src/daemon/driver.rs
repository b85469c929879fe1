//! Drives the protocol with the real clock, backing and fabric.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, Output, random_bytes};
use plaitfs_engine::journal::Journal;
use plaitfs_engine::protocol::{Action, Command, Event, Outcome, Rank, Status};
use plaitfs_engine::{Error, RankId, Result, Stamp};
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};

use crate::network::Network;

type Then = Box<dyn FnOnce(Result<Outcome>) + Send>;

enum Input {
    Command(Command, Then),
    Performed(u64, Result<Output>),
    Journal,
    Status(oneshot::Sender<Status>),
}

/// The way to a running protocol, from any thread. Its queue is as long as the requests, operations and
/// timers that feed it, each of which has a limit of its own.
#[derive(Clone)]
pub struct Engine(mpsc::UnboundedSender<Input>);

impl Engine {
    /// Runs a rank's protocol as a task of this thread's `LocalSet`.
    pub fn start(
        me: RankId,
        config: &Config,
        journal: &Arc<Journal>,
        backing: &Arc<Backing>,
        network: Option<Network>,
    ) -> Self {
        let (sender, inputs) = mpsc::unbounded_channel();
        let waker = sender.clone();
        journal.set_waker(move || drop(waker.send(Input::Journal)));
        let seed = u64::from_le_bytes(random_bytes());
        let rank = Rank::new(me, config.into(), journal.clone(), seed);
        tokio::task::spawn_local(drive(
            rank,
            Self(sender.clone()),
            inputs,
            backing.clone(),
            network,
        ));
        Self(sender)
    }

    /// `then` runs on the protocol's thread, so it must not block.
    pub fn submit(&self, command: Command, then: impl FnOnce(Result<Outcome>) + Send + 'static) {
        let _ = self.0.send(Input::Command(command, Box::new(then)));
    }

    /// For a thread that may block. What `then` makes of an outcome is dropped if nobody waits for it.
    pub fn ask<T: Send + 'static>(
        &self,
        command: Command,
        then: impl FnOnce(Outcome) -> T + Send + 'static,
    ) -> Receiver<Result<T>> {
        let (sender, answer) = sync_channel(1);
        self.submit(command, move |outcome| drop(sender.send(outcome.map(then))));
        answer
    }

    pub async fn command(&self, command: Command) -> Result<Outcome> {
        let (sender, outcome) = oneshot::channel();
        self.submit(command, |outcome| drop(sender.send(outcome)));
        outcome.await.map_err(|_| Error::new(Errno::SHUTDOWN, "the rank has stopped"))?
    }

    pub async fn status(&self) -> Status {
        let (sender, status) = oneshot::channel();
        let _ = self.0.send(Input::Status(sender));
        status.await.unwrap_or_default()
    }
}

async fn drive(
    mut rank: Rank,
    engine: Engine,
    mut inputs: mpsc::UnboundedReceiver<Input>,
    backing: Arc<Backing>,
    network: Option<Network>,
) {
    let (mut commands, mut next_command) = (HashMap::<u64, Then>::new(), 0);
    let receive = || async {
        match &network {
            Some(network) => network.receive().await,
            None => std::future::pending().await,
        }
    };
    let mut message = Box::pin(receive());
    loop {
        let timeout = rank.poll_timeout().map(|due| due.since(Stamp::now()));
        let event = tokio::select! {
            input = inputs.recv() => match input {
                None => return,
                Some(Input::Command(command, then)) => {
                    next_command += 1;
                    commands.insert(next_command, then);
                    Event::Command { id: next_command, command }
                }
                Some(Input::Performed(id, result)) => Event::Performed { id, result },
                Some(Input::Journal) => Event::Journal,
                Some(Input::Status(sender)) => {
                    let _ = sender.send(rank.status(Stamp::now()));
                    continue;
                }
            },
            (from, received) = &mut message => {
                message.set(receive());
                Event::Message { from, message: received }
            }
            () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => Event::Timeout,
        };
        rank.handle(Stamp::now(), event);
        while let Some(action) = rank.poll_action() {
            match action {
                Action::Send { to, message } => {
                    network.iter().for_each(|network| network.send(to, &message))
                }
                Action::Perform { id, op } => {
                    let (backing, engine) = (backing.clone(), engine.clone());
                    tokio::task::spawn_blocking(move || {
                        let result = backing.perform(&op);
                        tracing::trace!("{op}: {:?}", result.as_ref().err());
                        engine.0.send(Input::Performed(id, result)).is_ok()
                    });
                }
                Action::Finished { id, result } => {
                    commands.remove(&id).into_iter().for_each(|then| then(result.clone()))
                }
            }
        }
    }
}
