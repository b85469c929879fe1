//! Reads a file's index, to say who wrote which bytes of the main file, and when.
//!
//! Later entries void parts of earlier ones, so an index is read twice. A survey notes the edits and
//! some seek points; a walk then visits what is left of the records, in file order. Neither needs a
//! daemon, or changes anything in the backing. Only [`adopt`] does.

mod adoption;
mod contents;
mod copies;
mod edits;
mod entries;
mod fuzz;
mod outline;
mod seek_points;
mod survey;
mod verify;
mod view;
mod walk;
mod window;

use std::path::{Path, PathBuf};

use rustix::io::Errno;

pub use adoption::{Adoption, adopt};
pub use contents::Contents;
pub use copies::is_copy;
#[doc(hidden)]
pub use fuzz::fuzz_index;
use survey::Survey;
pub use verify::{Fault, Finding, MAX_FINDINGS, Verdict, WrittenBy};
use view::View;
pub(crate) use walk::Visitor;
use walk::Walk;
pub use walk::{Appended, Extent, Query, Source, Span};

use crate::backing::{Backing, fd_path};
use crate::{Context, Error, Result};

/// A main file and its index, as they were at one moment. Later appends are not seen.
pub struct History {
    backing: Backing,
    path: PathBuf,
    view: View,
    survey: Survey,
}

impl History {
    /// Opens the main file at `path`. `catalog` is a directory in which to keep the survey of a large
    /// index for next time; without one, all of the index is read and checked.
    pub fn open(backing: Backing, path: &Path, catalog: Option<&Path>) -> Result<Self> {
        let (view, survey) = look(&backing, path, |view| match (&view.index, catalog) {
            (Some(index), Some(dir)) => seek_points::survey(index, dir),
            _ => view.survey_from(Survey::default()),
        })?;
        Ok(Self { backing, path: path.into(), view, survey })
    }

    /// The file that is at `path` now. Only the new part of the same index is read.
    pub fn reopen(&self, backing: Backing, path: &Path) -> Result<Self> {
        let (view, survey) = self.look_again(&backing, path)?;
        Ok(Self { backing, path: path.into(), view, survey })
    }

    fn look_again(&self, backing: &Backing, path: &Path) -> Result<(View, Survey)> {
        look(backing, path, |view| {
            let same = view.id() == self.view.id();
            view.survey_from(if same { self.survey.clone() } else { Survey::default() })
        })
    }

    /// How many of the bytes that `earlier` had have not been truncated away since.
    pub fn kept_from(&self, earlier: &Self) -> u64 {
        earlier.kept_in(&self.view, &self.survey)
    }

    fn kept_in(&self, view: &View, survey: &Survey) -> u64 {
        let same = match self.view.id() {
            Some(id) => view.id() == Some(id),
            None => view.inode == self.view.inode && !view.birth.contradicts(self.view.birth),
        };
        let uncut = survey.edits.limit_from(self.survey.end);
        if same { uncut.min(view.len).min(self.view.len) } else { 0 }
    }

    /// Fails if bytes that this history describes have been truncated or overwritten since.
    pub(crate) fn ensure_unedited(&self) -> Result<()> {
        let (view, survey) = match self.look_again(&self.backing, &self.path) {
            // Our descriptor still leads to a file that was renamed or removed.
            Err(error) if error.is_missing() => {
                let later = self.look_again(&self.backing, &fd_path(&self.view.main))?;
                if self.view.is_removed()? {
                    return Ok(());
                }
                later
            }
            later => later?,
        };
        let overwritten = survey.edits.overwritten(0..self.len(), self.survey.end).next().is_some();
        let replaced = view.inode != self.view.inode && view.id() != self.view.id();
        if !replaced && (overwritten || self.kept_in(&view, &survey) < self.len()) {
            let message =
                format!("{:?} was truncated or overwritten meanwhile; try again", self.path);
            return Err(Error::new(Errno::AGAIN, message));
        }
        Ok(())
    }

    /// The written length of the main file.
    pub fn len(&self) -> u64 {
        self.view.len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_index(&self) -> bool {
        self.view.index.is_some()
    }

    /// The first offset in the index of damage that may matter.
    pub fn index_damage(&self) -> Option<u64> {
        self.survey.first_damage.or(self.lacks_tail().then_some(self.survey.end))
    }

    /// While an epoch is under way, half an entry at the end of the index is no damage.
    fn lacks_tail(&self) -> bool {
        let short = |index: &view::Index| self.survey.end < index.len.max(index.least_len());
        self.view.settled && self.view.index.as_ref().is_some_and(short)
    }

    /// The main file's path from the top of the backing.
    pub fn name(&self) -> &Path {
        self.path.strip_prefix(self.backing.path()).unwrap_or(&self.path)
    }

    pub(crate) fn main_file(&self) -> &std::fs::File {
        &self.view.main
    }

    pub fn contents(&self) -> Contents<'_> {
        Contents::new(&self.view.main, &self.path)
    }

    /// Visits spans in file order, and returns the offset from which a later walk should go on. With
    /// no times in the query, the spans lie end to end.
    pub fn walk(
        &self,
        query: &Query,
        mut visit: impl FnMut(Span<'_>) -> Result<()>,
    ) -> Result<u64> {
        self.walk_with(query, &mut visit)
    }

    pub(crate) fn walk_with(&self, query: &Query, visitor: &mut impl Visitor) -> Result<u64> {
        let walk = Walk {
            survey: &self.survey,
            len: self.view.len,
            settled: self.view.settled,
            lacks_tail: self.lacks_tail(),
            query,
        };
        match &self.view.index {
            Some(index) => walk.run(&index.file, visitor),
            None => walk.run(&Vec::new(), visitor),
        }
    }
}

/// How many threads share the reading of a large file.
fn threads() -> usize {
    const MAX_THREADS: usize = 4;
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

fn look(
    backing: &Backing,
    path: &Path,
    survey: impl FnOnce(&View) -> Result<Survey>,
) -> Result<(View, Survey)> {
    let mut view = View::take(backing, path)?;
    let survey = survey(&view).context(|| format!("cannot read the index of {path:?}"))?;
    // A file that has moved to a fresh inode has no snapshot with that inode until it rests.
    if !view.copied
        && survey
            .identity
            .is_some_and(|(inode, birth)| inode == view.inode && birth.contradicts(view.birth))
    {
        view.index = None;
        return Ok((view, Survey::default()));
    }
    Ok((view, survey))
}
