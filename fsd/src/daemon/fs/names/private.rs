//! In a group's backing, keeps the files that are not the group's to write away from `.plait`, and from other ranks.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plaitfs_engine::backing::group::{Audience, READ_WRITE, SEARCH};
use plaitfs_engine::format::listing::Listing;
use plaitfs_engine::protocol::{Ask, Command, Purpose};
use plaitfs_engine::{Error, Result};
use rustix::fs::Statx;
use rustix::io::Errno;

use super::nodes::Node;
use super::{Changes, Names};
use crate::fs::Caller;

/// How long a file that is to become private may take to come to rest, and how often that is asked for.
const REST_TIME: Duration = Duration::from_secs(3);
const REST_PAUSE: Duration = Duration::from_millis(20);

impl Names {
    fn ensure_reachable(&self, node: &Node) -> Result<()> {
        let audience = self.backing.audience();
        let mut above = self.nodes.ancestry(node.place().0).into_iter();
        above.try_for_each(|dir| Ok(audience.ensure(SEARCH, self.nodes.dir(dir.id)?)?))
    }

    /// Must pass before a file's bytes, or its name, go to the protocol.
    pub fn ensure_shared(&self, node: &Node, file: impl AsFd) -> Result<()> {
        let audience = self.backing.audience();
        if audience == Audience::User {
            return Ok(());
        }
        let granted = audience.ensure(READ_WRITE, file).map_err(Error::from);
        match granted.and_then(|()| self.ensure_reachable(node)) {
            Err(error) if error.errno() == Errno::ACCESS => {
                let message = format!(
                    "{:?} is private, and the backing is a group's; to append to it or take from it, \
                     let the group reach, read and write it",
                    self.path(node)
                );
                Err(Error::new(Errno::ACCESS, message))
            }
            outcome => outcome,
        }
    }

    /// As far as modes tell.
    pub(super) fn is_private(&self, node: &Node, stat: &Statx) -> bool {
        let audience = self.backing.audience();
        let is_hidden = || self.ensure_reachable(node).is_err_and(|it| it.errno() == Errno::ACCESS);
        audience != Audience::User && (!audience.may_have(READ_WRITE, stat) || is_hidden())
    }

    /// Any member can make up state for a private file. Only a link to it shows that there may be records to wait for.
    pub(super) fn credible(&self, node: &Node, stat: &Statx, listing: Listing) -> Listing {
        let pinned = listing.is_active() && stat.stx_nlink > 1;
        if !listing.is_empty() && !pinned && self.is_private(node, stat) {
            Listing::default()
        } else {
            listing
        }
    }

    /// No rank may write to a private file, so one must be at rest before it becomes so.
    pub(super) fn rest_if_withdrawn(
        &self,
        caller: &Caller,
        (node, fd): (&Arc<Node>, impl AsFd),
        changes: &Changes,
    ) -> Result<()> {
        let (audience, since) = (self.backing.audience(), Instant::now());
        while audience != Audience::User && changes.mode.or(changes.gid).is_some() {
            let view = self.fresh_view(node, &fd)?;
            let mut after = view.stat;
            after.stx_mode = changes.mode.map_or(after.stx_mode, |mode| mode as u16);
            after.stx_gid = changes.gid.unwrap_or(after.stx_gid);
            let withdrawn =
                audience.may_have(READ_WRITE, &view.stat) && !audience.may_have(READ_WRITE, &after);
            let Some(file) = view.listing.file().filter(|_| withdrawn && view.listing.is_active())
            else {
                break;
            };
            if since.elapsed() > REST_TIME {
                tracing::warn!(
                    "{:?} cannot be made private while it is being appended to",
                    self.path(node)
                );
                return Err(Errno::BUSY.into());
            }
            self.waits.command(caller, Command::Ask(file, Ask::Barrier(Purpose::Dismiss)))?;
            std::thread::sleep(REST_PAUSE);
        }
        Ok(())
    }
}
