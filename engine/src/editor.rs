//! An edit, from its command until it is known to have been made. It is made at most once.
//!
//! An owner makes an edit only in an epoch that this rank has *bound* it to, and names this rank as a writer
//! of that epoch. The rank does not confirm that it has stopped until it is told that the epoch is durable.
//! So if it is in doubt, and frames have since forgotten the edit, the file's state is still there, and
//! either lists the rank as unconfirmed or has moved to a fresh inode.

use std::collections::BTreeMap;
use std::rc::Rc;

use rustix::io::Errno;

use crate::command::Outcome;
use crate::format::frame::{EditId, remembers_all_after};
use crate::member::Router;
use crate::runtime::Shared;
use crate::store::{Anchor, Known};
use crate::wire::{Ask, Binding, Edit, Job, Purpose};
use crate::{Epoch, Error, File, Result};

pub struct Editor {
    router: Rc<Router>,
    /// The edits that are under way, each with the file that it is being asked of.
    edits: Shared<BTreeMap<EditId, (Edit, File, Fate)>>,
}

#[derive(Clone, Debug)]
enum Fate {
    Untried,
    /// That epoch may have been decided, or may yet be.
    Bound(Binding),
    Made(File, Epoch),
    Unknowable,
}

impl Fate {
    /// Says whether the edit may be made in another epoch, whose state does not show it.
    fn bind(&mut self, next: Binding) -> bool {
        match self {
            Self::Made(..) | Self::Unknowable => return false,
            Self::Bound(last) if last.file == next.file && next.epoch < last.epoch => return false,
            Self::Bound(last) if last.file == next.file && next.epoch > last.epoch => {
                let taken_over = next.listed || next.inode != last.inode;
                if taken_over && !remembers_all_after(&next.edits, last.edits.last().copied()) {
                    *self = Self::Unknowable;
                    return false;
                }
            }
            // Of two proposals for one epoch, one at most is decided.
            Self::Untried | Self::Bound(_) => {}
        }
        *self = Self::Bound(next);
        true
    }
}

impl Editor {
    pub fn new(router: Rc<Router>) -> Self {
        Self { router, edits: Shared::default() }
    }

    pub fn bind(&self, binding: Binding) -> Option<Edit> {
        self.edits.with(|edits| {
            let (edit, file, fate) = edits.get_mut(&binding.id)?;
            (*file == binding.file && fate.bind(binding)).then(|| edit.clone())
        })
    }

    pub fn made(&self, file: File, id: EditId) {
        self.edits.with(|edits| {
            if let Some((.., fate)) = edits.get_mut(&id)
                && let Fate::Bound(binding) = fate
            {
                *fate = Fate::Made(file, binding.epoch);
            }
        });
    }

    /// Whether it is in doubt of an edit that was bound to `epoch`, or to an earlier one.
    pub fn doubts(&self, file: File, epoch: Epoch) -> bool {
        let bound =
            |fate: &Fate| matches!(fate, Fate::Bound(it) if it.file == file && it.epoch <= epoch);
        self.edits.with(|edits| edits.values().any(|(.., fate)| bound(fate)))
    }

    pub async fn edit(&self, anchor: &Anchor, edit: Edit) -> Result<Outcome> {
        let (router, env) = (&self.router, &self.router.env);
        let id = EditId(env.runtime.random());
        let fate = || {
            self.edits.with(|edits| edits.get(&id).map_or(Fate::Untried, |(.., fate)| fate.clone()))
        };
        let attempt = async || {
            let located = env.disk.store().locate(anchor.inode).await?;
            let file = match (fate(), located) {
                (Fate::Made(file, epoch), _) => {
                    return router.ask(file, Ask::Settle(epoch)).await.map(|_| Some(Outcome::Done));
                }
                (Fate::Unknowable, _) => {
                    let name = String::from_utf8_lossy(&anchor.path);
                    let doubt = "this rank was away too long to tell whether its edit of";
                    let error = Error::new(Errno::IO, format!("{doubt} {name:?} was made"));
                    env.report.error(&error);
                    return Err(error);
                }
                (_, Known::No(_)) => return Ok(Some(Outcome::Unmanaged)),
                (_, Known::Yes((file, _))) => file,
            };
            self.edits.with(|edits| {
                edits.entry(id).or_insert((edit.clone(), file, Fate::Untried)).1 = file
            });
            // Pending bytes may reach the place of the edit. If they cannot be merged, the owner still
            // makes a truncation that drops them all.
            let merge = || router.ask(file, Ask::Barrier(Purpose::Edit));
            let (truncates_to, unmerged) = match edit {
                Edit::Overwritten { .. } => (None, None),
                Edit::Truncate(0) => (Some(0), None),
                Edit::Truncate(len) => (Some(len), merge().await.err()),
                Edit::Overwrite { .. } | Edit::Extend(_) => merge().await.map(|_| (None, None))?,
            };
            let job = Job::Edit { id, truncates_to, unmerged };
            let made = router.route(file, job, Some(anchor)).await?;
            Ok(made.then_some(Outcome::Done))
        };
        let outcome = env.runtime.restarting(attempt).await;
        let tried = !matches!(fate(), Fate::Untried);
        self.edits.with(|edits| edits.remove(&id));
        // After `ESTALE` the kernel would make the call again, as a new edit.
        let final_error = |error: Error| match error.errno() {
            Errno::STALE if tried => Error::new(Errno::IO, error.to_string()),
            _ => error,
        };
        outcome.map_err(final_error)
    }
}
