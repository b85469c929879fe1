//! Petitions: members' requests for a merge, which climb the tree that notices come down.
//!
//! A relay makes one request for all that have reached it since its last. A petition only saves
//! messages: a member that has any doubt of its outcome asks the owner itself.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use futures::channel::oneshot;

use super::Core;
use super::calls::Wait;
use super::member::{Membership, Status};
use super::message::{Ask, File, Purpose, Reply, Request};
use crate::{Epoch, RankId};

type Petitioners = Vec<oneshot::Sender<Option<Epoch>>>;

/// A member's place in its file's tree.
#[derive(Default)]
pub struct Branch {
    /// The rank that relayed the last notice.
    pub relay: Cell<Option<RankId>>,
    /// Counts the cuts that have reached the member.
    pub cuts: Cell<u64>,
    /// Whether the last of them was a survey, which shows that the file has many members.
    pub crowded: Cell<bool>,
    /// For each request that is on its way up: the petitions that came too late for it.
    waiting: RefCell<Vec<(Ask, Petitioners)>>,
}

impl Core {
    fn joined(&self, file: File) -> Option<Rc<Membership>> {
        let members = self.members_of(file.key);
        members.into_iter().find(|member| member.file() == file && member.epoch().is_some())
    }

    /// Petitions go only to lower ids, so stale relays cannot form a circle.
    pub(super) fn set_relay(&self, file: File, relay: Option<RankId>) {
        for member in self.members_of(file.key).iter().filter(|member| member.file() == file) {
            member.branch.relay.set(relay.filter(|relay| *relay < self.me));
        }
    }

    /// Says whether a relay had the request met, just as if this rank had asked the owner.
    pub(super) async fn petition(self: &Rc<Self>, file: File, ask: Ask) -> bool {
        let Some(member) = self.joined(file) else { return false };
        let is_owner = self.desks.borrow().contains_key(&file.key);
        let Some(relay) = member.branch.relay.get().filter(|_| !is_owner) else { return false };
        match ask {
            Ask::Merge { .. } | Ask::Barrier(Purpose::Sync | Purpose::Read) => {}
            // A file with many members is merged every interval as it is.
            Ask::Watch => return true,
            _ => return false,
        }
        let cuts = member.branch.cuts.get();
        let reply = self.call_with(relay, Request::Petition(file, ask), Wait::Brief).await;
        // With no cut, the owner has given this rank up, and must hear from it.
        let met = match reply {
            Ok(Reply::Granted(Some(epoch))) if member.branch.cuts.get() > cuts => {
                self.hears_of(&member, epoch).await
            }
            _ => false,
        };
        if !met {
            self.set_relay(file, None);
        }
        met
    }

    /// Waits a little for a notice, which the answer to a petition may have overtaken.
    async fn hears_of(&self, member: &Membership, epoch: Epoch) -> bool {
        let due = self.now() + self.settings.deadline / 2;
        while member.epoch().is_some_and(|known| known < epoch)
            && self.journal.backlog(member.info.id).is_some()
            && self.runtime.wait_until(due, &member.changed).await
        {}
        member.epoch() >= Some(epoch)
    }

    pub(super) async fn serve_petition(self: &Rc<Self>, file: File, ask: Ask) -> Reply {
        let Some(member) = self.joined(file) else { return Reply::Granted(None) };
        let (petitioner, granted) = oneshot::channel();
        {
            let mut waiting = member.branch.waiting.borrow_mut();
            match waiting.iter_mut().find(|(other, _)| *other == ask) {
                Some((_, petitioners)) => petitioners.push(petitioner),
                None => {
                    waiting.push((ask, vec![petitioner]));
                    self.spawn(|core| core.forward_petitions(member.clone(), ask));
                }
            }
        }
        Reply::Granted(granted.await.ok().flatten())
    }

    /// A petition is answered only by a request that was made after it came.
    async fn forward_petitions(self: Rc<Self>, member: Rc<Membership>, ask: Ask) {
        let take = || {
            let mut waiting = member.branch.waiting.borrow_mut();
            let place = waiting.iter().position(|(other, _)| *other == ask)?;
            if waiting[place].1.is_empty() {
                waiting.remove(place);
                return None;
            }
            Some(std::mem::take(&mut waiting[place].1))
        };
        while let Some(petitioners) = take() {
            let met = self.ask(member.file(), ask).await == Ok(true);
            if_planted!(
                StalePetition,
                take().into_iter().flatten().for_each(|late| _ = late.send(member.epoch()))
            );
            for petitioner in petitioners {
                let _ = petitioner.send(member.epoch().filter(|_| met));
            }
        }
    }
}

impl Membership {
    fn epoch(&self) -> Option<Epoch> {
        if let Status::Joined(epoch) = self.status.get() { Some(epoch) } else { None }
    }
}
