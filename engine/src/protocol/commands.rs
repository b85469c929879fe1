//! What a mount can ask of its rank.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use rustix::io::Errno;

use super::member::Membership;
use super::message::{Ask, File, Purpose};
use super::runtime::{FAULT_RETRIES, backoff};
use super::{Core, Landing, PartStep, StripeRead};
use crate::backing::Anchor;
use crate::error::Kind;
use crate::format::layout::Name;
use crate::format::listing::Listing;
use crate::store::Known;
use crate::{Error, FileId, FileKey, RankId, Result, Stamp, StreamId};

/// How often a command starts over because the file's state came or went under it.
const MAX_RESTARTS: u32 = 12;

#[derive(Clone, Debug)]
pub enum Command {
    /// Comes first. Starts to merge what the journal holds from the `dead` incarnations.
    Start {
        dead: Vec<RankId>,
    },
    /// Gives a handle on this rank's stream for a file, or `Unmanaged` if the file has no name left.
    /// Like `Edit`, fails with `ESTALE` if the file has moved and come to rest: open its path again.
    Open(Anchor),
    /// Puts on stable storage what this rank has taken so far: for one file, or for all.
    Sync(Option<FileKey>),
    /// The same, for the streams of dead incarnations. Returns once their files have let go of them.
    SyncRecovered,
    /// Merges what every reachable rank has taken so far.
    Barrier {
        key: FileKey,
        id: FileId,
        reading: bool,
    },
    /// The file has a reader: merge it every interval for a while.
    Watch {
        key: FileKey,
        id: FileId,
    },
    /// Gives `Unmanaged` if the file has no state, and the caller should edit it directly.
    Edit(Anchor, Edit),
    /// A file has lost its last name. The listing is from before that.
    Unlinked(Listing),
    /// Moves a file on by an epoch, which ends its need for anything that dead ranks left.
    Settle(FileKey),
    /// Comes last. Refuses further appends, merges, and leaves nothing of this rank's in the backing
    /// except its card. May be repeated after a failure.
    Stop,
    /// Merges as for a reader, and has the ranks that have closed the file leave it now.
    Dismiss {
        key: FileKey,
        id: FileId,
    },
    /// A step of one task's part in an ordered round. The caller gives each part a number of its own.
    Part(u64, PartStep),
    Stripe(StripeRead),
}

#[derive(Clone, Debug)]
pub enum Edit {
    Truncate(u64),
    /// Lengthens the file to this, unless appends have made it longer already.
    Extend(u64),
    /// At most [`super::MAX_BLOCK`] bytes.
    Overwrite {
        offset: u64,
        bytes: Bytes,
    },
    /// Tells the index of bytes that were overwritten directly, while the file was not active.
    Overwritten {
        offset: u64,
        len: u64,
    },
    /// Only a rank itself can make this one.
    Land(Landing),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Opened {
        key: FileKey,
        stream: StreamId,
    },
    Unmanaged,
    /// An ordered round is over. For a read, this is the task's share.
    Range {
        start: u64,
        end: u64,
    },
}

impl Core {
    pub(super) async fn obey(self: &Rc<Self>, command: Command) -> Result<Outcome> {
        match command {
            Command::Start { dead } => self.start(dead).await?,
            Command::Open(anchor) => return or_unmanaged(self.open(&anchor).await),
            Command::Sync(Some(key)) => self.sync(self.members_of(key)).await?,
            Command::Sync(None) => self.sync(self.all_members()).await?,
            Command::SyncRecovered => self.drain(|member| member.info.id.rank != self.me).await?,
            Command::Barrier { key, id, reading } => {
                let purpose = if reading { Purpose::Read } else { Purpose::Sync };
                self.ask(File { key, id }, Ask::Barrier(purpose)).await?;
            }
            Command::Watch { key, id } => drop(self.ask(File { key, id }, Ask::Watch).await?),
            Command::Edit(anchor, edit) => return or_unmanaged(self.edit(&anchor, edit).await),
            Command::Unlinked(listing) => self.unlinked(&listing).await?,
            Command::Settle(key) => match self.store().locate(key.0).await? {
                Known::Yes((key, head)) => {
                    self.ask(File { key, id: head.id }, Ask::Settle(head.epoch.next())).await?;
                }
                // A purge may have left the directory empty.
                Known::No(_) => self.store().clear(&Listing { key, ..Listing::default() }).await?,
            },
            Command::Stop => self.stop().await?,
            Command::Dismiss { key, id } => {
                self.ask(File { key, id }, Ask::Barrier(Purpose::Dismiss)).await?;
            }
            Command::Part(id, step) => return Box::pin(self.step_part(id, step)).await,
            Command::Stripe(wanted) => return self.read_stripe(wanted).await,
        }
        Ok(Outcome::Done)
    }

    async fn start(self: &Rc<Self>, dead: Vec<RankId>) -> Result<()> {
        self.create_stage().await?;
        dead.into_iter().for_each(|rank| self.suspect(rank, None));
        for info in self.journal.streams() {
            let member = self.enrol(info);
            self.spawn(|core| core.tend_stream(member));
        }
        Ok(())
    }

    fn all_members(&self) -> Vec<Rc<Membership>> {
        self.members.borrow().values().cloned().collect()
    }

    /// One file's failure does not stop the others.
    pub(super) async fn sync(self: &Rc<Self>, members: Vec<Rc<Membership>>) -> Result<()> {
        join_all(members.iter().map(|member| self.sync_stream(member))).await.into_iter().collect()
    }

    /// Merges the chosen streams, which take no more records, and waits for them to end.
    async fn drain(self: &Rc<Self>, chosen: impl Fn(&Membership) -> bool) -> Result<()> {
        let mut members = self.all_members();
        members.retain(|member| chosen(member));
        self.sync(members).await?;
        while self.members.borrow().values().any(|member| chosen(member)) {
            self.vacated.wait().await;
        }
        Ok(())
    }

    pub(super) async fn restarting(
        &self,
        attempt: impl AsyncFn() -> Result<Option<Outcome>>,
    ) -> Result<Outcome> {
        let mut retries = 0..FAULT_RETRIES;
        for restarts in 0..MAX_RESTARTS {
            match attempt().await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error) if error.may_pass() && retries.next().is_some() => {}
                Err(error) => return Err(error),
            }
            self.runtime.jitter(backoff(restarts) - backoff(0)).await;
        }
        Err(Error::new(
            Errno::BUSY,
            "the file's state keeps changing; is there something foreign in .plait/files?",
        ))
    }

    async fn unlinked(self: &Rc<Self>, listing: &Listing) -> Result<()> {
        let Some(head) = listing.head() else { return Ok(()) };
        if listing.is_active()
            || self.store().remove_state(listing.key, head, false).await?.is_none()
        {
            self.ask(File { key: listing.key, id: head.id }, Ask::Barrier(Purpose::Edit)).await?;
        }
        Ok(())
    }

    async fn stop(self: &Rc<Self>) -> Result<()> {
        self.cancel_parts();
        self.journal.shut(self.now());
        self.all_members().iter().for_each(|member| member.changed.raise());
        self.drain(|_| true).await?;
        self.leaving.set(true);
        self.stop_reading().await;
        self.desks.borrow().values().for_each(|desk| desk.wake());
        for attempt in 0..MAX_RESTARTS {
            while !self.desks.borrow().is_empty() {
                self.vacated.wait().await;
            }
            if self.holds.is_empty() {
                return self.store().unlink(&Name::stage(self.me)).await;
            }
            self.runtime.sleep(backoff(attempt) - backoff(0)).await;
            self.settle_holds(Stamp::MAX).await?;
        }
        let cause = self.status.borrow().last_error.clone();
        Err(cause.unwrap_or_else(|| {
            Error::new(Errno::BUSY, "other ranks still need this one's stage log")
        }))
    }
}

fn or_unmanaged(outcome: Result<Outcome>) -> Result<Outcome> {
    outcome.or_else(|error| {
        if error.kind() == Kind::Nameless { Ok(Outcome::Unmanaged) } else { Err(error) }
    })
}
