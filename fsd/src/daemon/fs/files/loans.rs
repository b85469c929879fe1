//! Lets a `stat` by name use the attributes that its own lookup has just fetched, and so cost one request, not two.
//!
//! The kernel cannot keep attributes for less than a tick. But it looks a file's name up for every call, so only a
//! descriptor could reach old ones, and an open *recalls* them.

use std::sync::OnceLock;
use std::time::Duration;

use plaitfs_engine::{Date, Result};
use rustix::fs::FileType;

use super::Files;
use super::attrs::shown;
use crate::fs::names::{Node, View};

/// The kernel rounds it up to its tick.
const LOAN: Duration = Duration::from_nanos(1);
/// An `O_PATH` descriptor recalls nothing, so a file that has changed within so many seconds is not lent.
const QUIET_SECONDS: i64 = 2;

/// Makes the kernel forget a node's attributes, and ignore those that are on their way to it.
pub type Recall = OnceLock<Box<dyn Fn(u64) -> Result<()> + Send + Sync>>;

#[derive(Default)]
pub(super) struct Loan {
    handles: u32,
    /// The change time, size and links that the last lookup found.
    found: Option<(Date, u64, u32)>,
    lent: bool,
    /// The kernel has ignored the size that the last lookup gave it.
    pub ignored: bool,
}

impl Files {
    /// Nothing is lent without this.
    pub fn recall_by(&self, recall: impl Fn(u64) -> Result<()> + Send + Sync + 'static) {
        self.recall.get_or_init(|| Box::new(recall));
    }

    /// How long the kernel may keep the attributes that a lookup has found.
    pub fn lend(&self, View { node, mirror, stat, listing }: &View) -> Result<Duration> {
        let regular = FileType::from_raw_mode(stat.stx_mode.into()).is_file();
        if !regular || mirror.is_some() || self.recall.get().is_none() {
            return Ok(Duration::ZERO);
        }
        let (mut loan, changed) = (shown(node).loan.lock(), Date::from(stat.stx_ctime));
        let found = (changed, stat.stx_size, stat.stx_nlink);
        // Of two lookups at once, the kernel believes the one that returns first.
        let differs = loan.found.is_some_and(|before| before != found);
        loan.ignored = differs && self.recall(node, &mut loan)?;
        loan.found = Some(found);
        let quiet = changed.split().0 + QUIET_SECONDS < self.appends.calendar().now().split().0;
        let plain = stat.stx_nlink == 1 && !listing.is_active() && node.shows_its_id();
        let lends = plain && quiet && !differs && loan.handles == 0;
        loan.lent |= lends;
        Ok(if lends { LOAN } else { Duration::ZERO })
    }

    /// Says whether there was anything to recall.
    fn recall(&self, node: &Node, loan: &mut Loan) -> Result<bool> {
        let Some(recall) = self.recall.get().filter(|_| loan.lent) else { return Ok(false) };
        recall(node.id)?;
        loan.lent = false;
        Ok(true)
    }

    /// For a new handle, until [`Files::resume_loans`].
    pub(super) fn suspend_loans(&self, node: &Node) -> Result<()> {
        let mut loan = shown(node).loan.lock();
        self.recall(node, &mut loan)?;
        loan.handles += 1;
        Ok(())
    }

    pub(super) fn resume_loans(&self, node: &Node) {
        shown(node).loan.lock().handles -= 1;
    }
}
