//! The owner: the rank that runs a file's epochs for now.
//!
//! Ownership is not a lock. Any rank may load the head and try to rename it; the others send their
//! requests to the last one that did, because that is faster.
//!
//! One task serves each file. Its `Preparer` takes an epoch from `Proposed` to `Staged`, its `Committer`
//! from there through `Decided` and `Durable` to written, and its `Requests` wait for the outcome.

mod committer;
mod edits;
mod main_file;
mod phases;
mod preparer;
mod requests;
mod restore;
mod rounds;
mod saving;
mod task;

use std::collections::BTreeMap;
use std::rc::Rc;

use self::requests::Mailbox;
pub use self::requests::Query;
use self::task::Common;
use crate::env::Env;
use crate::runtime::{Shared, Signal};
use crate::wire::Answer;
use crate::{Epoch, File, FileKey, Result};

/// The mailboxes of the files that this rank is serving.
pub struct Owners {
    common: Rc<Common>,
    mailboxes: Shared<BTreeMap<FileKey, Mailbox>>,
    vacated: Signal,
}

impl Owners {
    pub fn new(env: Rc<Env>) -> Rc<Self> {
        let common = Rc::new(Common::new(env));
        Rc::new(Self { common, mailboxes: Shared::default(), vacated: Signal::default() })
    }

    fn mailbox(&self, key: FileKey) -> Option<Mailbox> {
        self.mailboxes.with(|mailboxes| mailboxes.get(&key).cloned())
    }

    pub fn is_serving(&self, key: FileKey) -> bool {
        self.mailbox(key).is_some()
    }

    /// Hands a request to the file's task, starting one if need be.
    pub async fn submit(self: &Rc<Self>, query: Query) -> Result<Answer> {
        let key = query.file.key;
        let mailbox = self.mailbox(key).unwrap_or_else(|| {
            let (owners, mailbox) = (self.clone(), Mailbox::default());
            self.mailboxes.with(|mailboxes| mailboxes.insert(key, mailbox.clone()));
            let (common, served) = (self.common.clone(), mailbox.clone());
            self.common.env.runtime.spawn(async move {
                task::serve(common, key, served).await;
                owners.mailboxes.with(|mailboxes| mailboxes.remove(&key));
                owners.vacated.raise();
            });
            mailbox
        });
        mailbox.post(query).await
    }

    /// Word has come that an epoch is finished.
    pub fn heard_of(&self, file: File, epoch: Epoch) {
        self.mailbox(file.key).inspect(|mailbox| mailbox.heard_of(file.id, epoch));
    }

    /// For a rank that is leaving: returns when it owns no file.
    pub async fn resign(&self) {
        self.mailboxes.with(|mailboxes| mailboxes.values().for_each(|it| it.changed.raise()));
        self.vacated.until(|| self.mailboxes.with(|mailboxes| mailboxes.is_empty())).await;
    }
}
