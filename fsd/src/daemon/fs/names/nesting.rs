//! Backings inside this one. The innermost owns a file, since two would merge over each other's records.

use std::sync::Arc;

use plaitfs_engine::format::layout::STATE_DIR;
use plaitfs_engine::{Error, Result};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::Names;
use super::nodes::{Node, kind, stat_at};
use super::views::View;

impl Names {
    pub fn ensure_innermost(&self, view: &View) -> Result<()> {
        if view.links() == 0 {
            return Ok(());
        }
        self.ensure_no_backing(&self.nodes.ancestry(view.node.place().0))
    }

    /// Fails if the way from one directory to another crosses the border of a backing.
    pub(super) fn ensure_same_backing(&self, from: u64, to: u64) -> Result<()> {
        if from == to {
            return Ok(());
        }
        let (mut up, mut down) = (self.nodes.ancestry(from), self.nodes.ancestry(to));
        while up.last().zip(down.last()).is_some_and(|(one, other)| one.id == other.id) {
            up.pop();
            down.pop();
        }
        self.ensure_no_backing(&[up, down].concat())
    }

    fn ensure_no_backing(&self, dirs: &[Arc<Node>]) -> Result<()> {
        for dir in dirs {
            let open = match self.nodes.dir_in_place(dir.id) {
                // An open file may have left a directory that has been removed since.
                Err(error) if error.errno() == Errno::STALE => continue,
                open => open?,
            };
            match stat_at(open, STATE_DIR) {
                Ok(stat) if kind(&stat) == FileType::Directory => {
                    let inner = self.backing.path().join(self.nodes.path(dir));
                    let message = format!(
                        "{inner:?} is a backing of its own; use its files through a mount of that"
                    );
                    tracing::warn!("{message}");
                    return Err(Error::new(Errno::XDEV, message));
                }
                Ok(_) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}
