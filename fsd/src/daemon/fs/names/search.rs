//! Looks for a directory that another rank has renamed while this one had no descriptor of it.
//!
//! Only root could open it by its handle. Most renames end close to where they began, so the search spreads from there.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use plaitfs_engine::Result;
use plaitfs_engine::format::layout::STATE_DIR;
use rustix::fs::{self, Advice, FileType, OFlags, RawDir};
use rustix::io::Errno;

use super::nodes::{Node, Nodes, ROOT, kind, reopen, stat_at};

const MAX_DIRS: usize = 4096;
const MAX_ENTRIES: usize = 1 << 18;
/// After a search in vain, a directory gets no other for this long, or for ten times what that took.
const MIN_PAUSE: Duration = Duration::from_secs(1);

struct Search<'a> {
    nodes: &'a Nodes,
    /// Any of these will do: the directory, and those above it that are lost too.
    lost: &'a [Arc<Node>],
    /// The directories to read, each as a path from a node.
    queue: VecDeque<(u64, PathBuf)>,
    /// The numbers of those that were read.
    read: HashSet<u64>,
    entries: usize,
}

impl Nodes {
    /// A descriptor of a directory, wherever that is now.
    pub fn dir(&self, id: u64) -> Result<Arc<File>> {
        match self.dir_in_place(id) {
            Err(error) if error.errno() == Errno::STALE => {}
            reached => return reached,
        }
        let node = self.get(id)?;
        if node.is_retired() {
            return Err(Errno::STALE.into());
        }
        let mut next_search = node.next_search.lock();
        let start = Instant::now();
        let due = next_search.is_none_or(|next| next <= start);
        // Each round finds a directory further down the way, unless renames go on meanwhile.
        let mut rounds = 0..self.ancestry(id).len();
        loop {
            match self.dir_in_place(id) {
                Err(error) if error.errno() == Errno::STALE && due => {}
                reached => return reached,
            }
            if rounds.next().is_none() || !self.search(id) {
                break;
            }
        }
        if next_search.replace(Instant::now() + MIN_PAUSE.max(start.elapsed() * 10)).is_none() {
            let path = self.path(&node);
            tracing::warn!("the directory {path:?} is in use, but was removed or moved far away");
        }
        Err(Errno::STALE.into())
    }

    /// Says whether it has found a directory, and corrected its place. An error only hides part of the tree.
    fn search(&self, id: u64) -> bool {
        let way = self.ancestry(id);
        let reached = way.iter().position(|dir| self.dir_in_place(dir.id).is_ok());
        let (lost, above) = way.split_at(reached.unwrap_or(way.len()));
        if lost.is_empty() {
            return true;
        }
        let mut above = above.iter().map(|dir| dir.id).chain([ROOT]);
        let (queue, read) = Default::default();
        let mut search = Search { nodes: self, lost, queue, read, entries: 0 };
        search.queue.extend(above.next().map(|top| (top, PathBuf::new())));
        for _ in 0..MAX_DIRS {
            let next = search.queue.pop_front().filter(|_| search.entries <= MAX_ENTRIES);
            let Some((top, path)) = next else { break };
            if path.as_os_str().is_empty() {
                search.queue.extend(above.next().map(|top| (top, PathBuf::new())));
            }
            if search.look_in(top, &path) == Ok(true) {
                return true;
            }
        }
        false
    }
}

impl Search<'_> {
    fn look_in(&mut self, top: u64, path: &Path) -> Result<bool> {
        let devices = self.nodes.devices();
        let (seen, dir) = devices.find(self.nodes.dir_in_place(top)?, path.join(".").as_ref())?;
        let wanted = self.lost.iter().any(|node| node.foreign == seen.identity.foreign);
        if !wanted || !self.read.insert(seen.identity.number) {
            return Ok(false);
        }
        let entries = self.subdirectories(reopen(&dir, OFlags::DIRECTORY)?.into())?;
        // What has gone into a backing of its own is no longer this mount's.
        if seen.identity.number != ROOT && entries.iter().any(|(name, _)| name == STATE_DIR) {
            return Ok(false);
        }
        for (name, inode) in entries.iter().filter(|(name, _)| name != STATE_DIR) {
            let is_there =
                |node: &Node| devices.find(&dir, name).is_ok_and(|it| node.is(&it.0.identity));
            if let Some(node) = self.lost.iter().find(|it| it.inode == *inode && is_there(it)) {
                node.rename(top, path.join(name).as_ref());
                return Ok(true);
            }
            if self.queue.len() < MAX_DIRS {
                self.queue.push_back((top, path.join(name)));
            }
        }
        Ok(false)
    }

    /// With their inode numbers.
    fn subdirectories(&mut self, dir: File) -> Result<Vec<(OsString, u64)>> {
        // NFS keeps a listing while the directory's time stands.
        let _ = fs::fadvise(&dir, 0, None, Advice::DontNeed);
        let (mut buffer, mut found) = (Vec::with_capacity(32 << 10), Vec::new());
        let mut entries = RawDir::new(&dir, buffer.spare_capacity_mut());
        while let Some(entry) = entries.next().transpose()? {
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                break;
            }
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                FileType::Unknown => stat_at(&dir, name).ok().map(|stat| kind(&stat)),
                kind => Some(kind),
            };
            if kind == Some(FileType::Directory) && name != "." && name != ".." {
                found.push((name.to_owned(), entry.ino()));
            }
        }
        Ok(found)
    }
}
