//! An edit, from its command until it is known to have been made. It is made at most once.
//!
//! Only the rank that wants an edit decides it. If that rank then loses the file, it may not know
//! whether its decision stood, and frames remember few edits. But whoever takes over an unfinished edit
//! lists its rank as unconfirmed, and that rank does not confirm while it is in doubt. So the file's
//! state stays, and either still lists the rank or has moved to a fresh inode.

use std::cell::RefCell;
use std::rc::Rc;

use rustix::io::Errno;

use super::holds::Engaged;
use super::message::{Ask, File, Purpose};
use super::owner::Job;
use super::{Core, Edit, Outcome};
use crate::backing::Anchor;
use crate::format::frame::{EditId, State};
use crate::store::Known;
use crate::{Error, FileId, RankId, Result};

pub struct Editing {
    pub id: EditId,
    pub edit: Edit,
    fate: RefCell<Fate>,
    /// Where the file's name was found, if it had to be looked for.
    pub path: RefCell<Option<Vec<u8>>>,
}

enum Fate {
    Untried,
    /// A head has been renamed for it, or may have been. These are of the state before.
    Proposed {
        file: FileId,
        inode: u64,
        previous: Option<EditId>,
        _unconfirmed: Engaged,
    },
    Decided,
}

impl Editing {
    pub fn new(id: EditId, edit: Edit) -> Rc<Self> {
        Rc::new(Self { id, edit, fate: RefCell::new(Fate::Untried), path: RefCell::default() })
    }

    pub fn proposed(&self, before: &State, hold: Engaged) {
        let (file, inode, previous) = (before.id, before.inode, before.edits.last().copied());
        self.fate.replace(Fate::Proposed { file, inode, previous, _unconfirmed: hold });
    }

    /// The decision is on stable storage.
    pub fn decided(&self) {
        self.fate.replace(Fate::Decided);
    }

    fn is_decided(&self) -> bool {
        matches!(*self.fate.borrow(), Fate::Decided)
    }

    /// Whether `state`, read from the head, comes after the edit.
    pub fn is_in(&self, state: &State) -> bool {
        self.is_decided() || state.edits.contains(&self.id)
    }

    /// Fails unless `state`, which the edit is not in, shows that it was never decided.
    pub fn start_over(&self, state: &State, me: RankId) -> Result<()> {
        if let Fate::Proposed { file, inode, previous, .. } = *self.fate.borrow() {
            let taken_over =
                state.inode != inode || state.unconfirmed.iter().any(|writer| writer.rank == me);
            if file == state.id && taken_over && !state.remembers_all_after(previous) {
                let path = String::from_utf8_lossy(&state.path);
                let message = format!(
                    "this rank was away too long to tell whether its edit of {path:?} was made"
                );
                return Err(Error::new(Errno::IO, message));
            }
        }
        self.fate.replace(Fate::Untried);
        Ok(())
    }
}

impl Core {
    pub(super) async fn edit(self: &Rc<Self>, anchor: &Anchor, edit: Edit) -> Result<Outcome> {
        let editing = Editing::new(EditId(self.runtime.random()), edit);
        let attempt = async || {
            let Known::Yes((key, head)) = self.store().locate(anchor.inode).await? else {
                return Ok(Some(if editing.is_decided() {
                    Outcome::Done
                } else {
                    Outcome::Unmanaged
                }));
            };
            let file = File { key, id: head.id };
            match editing.edit {
                Edit::Truncate(0) | Edit::Overwritten { .. } | Edit::Land(_) => {}
                // Pending bytes may reach the place of the edit. If they cannot be merged, the owner
                // still makes a truncation that drops them all.
                Edit::Truncate(_) => drop(self.ask(file, Ask::Barrier(Purpose::Edit)).await),
                Edit::Overwrite { .. } | Edit::Extend(_) => {
                    self.ask(file, Ask::Barrier(Purpose::Edit)).await?;
                }
            }
            let job = Job::Edit(editing.clone());
            Ok(self.route(file, job, Some(anchor)).await?.then_some(Outcome::Done))
        };
        // After `ESTALE` the kernel would make the call again, as a new edit.
        self.restarting(attempt).await.map_err(|error| {
            match (error.errno(), &*editing.fate.borrow()) {
                (Errno::STALE, Fate::Proposed { .. } | Fate::Decided) => {
                    Error::new(Errno::IO, error.to_string())
                }
                _ => error,
            }
        })
    }
}
