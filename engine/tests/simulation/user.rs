//! What users' processes do on a mount, by way of the same calls that the FUSE adapter makes.

use plaitfs_engine::backing::Anchor;
use plaitfs_engine::format::Writer;
use plaitfs_engine::journal::{Append, Refusal, Source};
use plaitfs_engine::protocol::{Command, Edit, Outcome};
use plaitfs_engine::{FileKey, StreamId};

use crate::daemon::{Alive, Mount};
use crate::ledger::{Change, Record};
use crate::scenario::Climate;
use crate::server::{Handle, TOP};
use crate::world::{MILLI, Time, trace};

/// A descriptor, which keeps its inode's number from being used again.
pub struct Open {
    mount: Mount,
    /// Its place in the ledger.
    pub file: usize,
    inode: Handle,
    anchor: Anchor,
    at: Time,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.mount.sim.world().server.inodes[self.inode].opens -= 1;
    }
}

/// One job after another, until `until`.
pub async fn work(mount: Mount, until: Time) -> Alive {
    let scenario = mount.sim.world().scenario.clone();
    loop {
        mount.dawdle(scenario.think).await?;
        if mount.sim.now() >= until {
            return Ok(());
        }
        let (path, job) =
            mount.sim.with(|world| (world.rng.usize(..scenario.files), world.rng.f64()));
        let open = Open::new(&mount, path);
        match job {
            _ if job < scenario.edit => open.edit().await?,
            _ if job < scenario.edit + scenario.unlink => open.unlink().await?,
            0.85.. => open.read().await?,
            _ => open.append_some(scenario.think / 2).await?,
        }
    }
}

impl Open {
    /// Opens one of the paths, creating the file if need be.
    pub fn new(mount: &Mount, path: usize) -> Self {
        let (world, path) = (&mut *mount.sim.world(), format!("file{path}"));
        let inode = world.server.lookup((TOP, &path)).unwrap_or_else(|_| {
            world.ledger.created(&path);
            world.server.create((TOP, &path)).unwrap()
        });
        world.server.inodes[inode].opens += 1;
        let (file, anchor) = (world.ledger.file_at(&path), world.server.anchor(inode, &path));
        Self { mount: mount.clone(), file, inode, anchor, at: world.now }
    }

    pub async fn join(&self) -> Alive<Option<(FileKey, StreamId)>> {
        let (listing, len) = self.mount.sim.with(|world| {
            (world.server.look(self.inode), world.server.visible(self.inode).len() as u64)
        });
        let reopen = |head| self.mount.journal().reopen(listing.key, &head, len);
        if let Some(stream) = listing.head().and_then(reopen) {
            return Ok(Some((listing.key, stream)));
        }
        Ok(match self.mount.command(Command::Open(self.anchor.clone())).await? {
            Some(Outcome::Opened { key, stream }) => Some((key, stream)),
            Some(_) => {
                let removed = self.mount.sim.world().ledger.files[self.file].is_removed();
                assert!(removed, "a file that has a name was refused as unmanaged");
                None
            }
            None => None,
        })
    }

    /// Opens for appending, writes some bursts of records, perhaps syncs some, and closes.
    pub async fn append_some(&self, pause: Time) -> Alive {
        let (mount, sim, journal) = (&self.mount, &self.mount.sim, self.mount.journal());
        let Some((mut key, mut stream)) = self.join().await? else { return Ok(()) };
        let source = Source { handle: sim.world().serial(), process: 1 };
        let mut unsynced = Vec::new();
        'bursts: for _ in 0..sim.with(|world| world.rng.u8(1..4)) {
            for _ in 0..sim.with(|world| world.rng.u8(1..7)) {
                let len = sim.with(|world| world.span(700) as usize);
                loop {
                    match self.append(stream, source, len) {
                        Ok(record) => break unsynced.push(record),
                        Err(Refusal::Full) => mount.sleep(20 * MILLI).await?,
                        Err(Refusal::Stale) => {
                            journal.close(stream, source.handle, mount.stamp());
                            let Some(joined) = self.join().await? else { return Ok(()) };
                            (key, stream) = joined;
                            unsynced.clear();
                        }
                        Err(Refusal::Failed(error)) => {
                            let stormy = sim.world().scenario.climate == Climate::Stormy;
                            assert!(stormy, "a write failed without cause: {error}");
                            break 'bursts;
                        }
                    }
                }
                mount.dawdle(8 * MILLI).await?;
            }
            if sim.with(|world| world.chance(0.3)) {
                journal.seal_handle(stream, source.handle, mount.stamp());
                if mount.command(Command::Sync(Some(key))).await?.is_some() {
                    let world = sim.world();
                    unsynced
                        .drain(..)
                        .for_each(|record| world.ledger.check_safe(record, &world.server));
                }
            }
            mount.dawdle(pause).await?;
        }
        journal.flush(stream, source, mount.stamp()).unwrap();
        journal.close(stream, source.handle, mount.stamp());
        Ok(())
    }

    pub fn append(&self, stream: StreamId, source: Source, len: usize) -> Result<usize, Refusal> {
        let (journal, stamp, node) = (self.mount.journal(), self.mount.stamp(), self.mount.node);
        let mut world = self.mount.sim.world();
        let number = world.ledger.records.len();
        let bytes = format!("{number}:{}\n", "x".repeat(len)).into_bytes();
        let writer = Writer { pid: number as u32, task: Some(node as u32) };
        let mut append = Append { source, ..Append::whole(writer, stamp, &bytes) };
        journal.append(stream, &mut append).inspect_err(|refusal| {
            if let Refusal::Failed(error) = refusal {
                journal.abandon(stream, &append, error);
            }
        })?;
        trace!(world, "node {node} APPENDS record {number} ({} bytes) to {stream:?}", bytes.len());
        let record = Record::new(self.file, node, (self.at, world.now), bytes.clone());
        world.ledger.records.push(record);
        Ok(number)
    }

    pub async fn read(&self) -> Alive {
        let (mount, sim, began) = (&self.mount, &self.mount.sim, self.mount.sim.now());
        let listing = sim.world().server.look(self.inode);
        if let Some(head) = listing.head().filter(|_| listing.is_active()) {
            let barrier = Command::Barrier { key: listing.key, id: head.id, reading: true };
            if mount.command(barrier).await?.is_none() {
                return Ok(());
            }
        }
        let size = sim.world().server.stat(self.inode).size;
        mount.dawdle(20 * MILLI).await?;
        let len = sim.world().server.look(self.inode).visible_len(size);
        mount.dawdle(20 * MILLI).await?;
        let world = sim.world();
        let bytes = world.server.inodes[self.inode].read(0, len as usize);
        let in_reach = world.scenario.climate == Climate::Calm
            || world.ledger.recovered_at.is_some_and(|at| at <= began);
        world.ledger.check_read(self.file, bytes, began, in_reach);
        Ok(())
    }

    async fn edit(&self) -> Alive {
        let sim = &self.mount.sim;
        let begun = sim.with(|world| world.ledger.begin_edit(self.file, &mut world.rng, world.now));
        let Some((number, change)) = begun else { return Ok(()) };
        let edit = match change {
            Change::Truncate(len) => Edit::Truncate(len as u64),
            Change::Overwrite(offset, byte) => {
                Edit::Overwrite { offset: offset as u64, bytes: vec![byte].into() }
            }
            Change::Unlink => unreachable!("not an edit"),
        };
        loop {
            let command = Command::Edit(self.anchor.clone(), edit.clone());
            let Some(outcome) = self.mount.command(command).await? else { return Ok(()) };
            let world = &mut *sim.world();
            if outcome == Outcome::Unmanaged && !world.ledger.files[self.file].is_removed() {
                if world.server.look(self.inode).head().is_some() {
                    continue;
                }
                let inode = &mut world.server.inodes[self.inode];
                match change {
                    Change::Truncate(len) => inode.bytes.resize(len, 0),
                    Change::Overwrite(offset, byte) => inode.write(offset, &[byte]),
                    Change::Unlink => {}
                }
                world.ledger.watch(&world.server, world.now);
            }
            world.ledger.end_edit(self.file, number, world.now);
            return Ok(());
        }
    }

    async fn unlink(self) -> Alive {
        let (mount, file) = (self.mount.clone(), self.file);
        let (listing, number) = mount.sim.with(|world| {
            let path = str::from_utf8(&self.anchor.path).unwrap();
            trace!(world, "node {} UNLINKS {path}", mount.node);
            let listing = world.server.look(self.inode);
            world.server.remove((TOP, path)).unwrap();
            (listing, world.ledger.begin(file, Change::Unlink, world.now))
        });
        drop(self);
        if mount.command(Command::Unlinked(listing)).await?.is_some() {
            mount.sim.with(|world| world.ledger.end_edit(file, number, world.now));
        }
        Ok(())
    }
}
