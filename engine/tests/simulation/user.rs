//! What users' processes do on a mount, by way of the same calls that the FUSE adapter makes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use plaitfs_config::Records;
use plaitfs_engine::backing::Anchor;
use plaitfs_engine::format::Writer;
use plaitfs_engine::journal::{Append, Call, More, Refusal, Source};
use plaitfs_engine::protocol::{Command, Edit, Outcome};
use plaitfs_engine::{FileKey, StreamId, access};

use crate::daemon::{Alive, Mount};
use crate::ledger::{Change, Record};
use crate::scenario::Climate;
use crate::server::{Handle, TOP};
use crate::world::{MILLI, SECOND, Time, trace};

/// A descriptor, which keeps its inode's number from being used again.
pub struct Open {
    mount: Mount,
    /// Its place in the ledger.
    pub file: usize,
    /// Which of the users' paths led to it.
    path: usize,
    pub inode: Handle,
    pub anchor: Anchor,
    at: Time,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.mount.sim.world().server.inodes[self.inode].opens -= 1;
    }
}

/// Whether a `write` that the kernel has split has returned.
#[derive(Clone, Default)]
struct Returned(Arc<AtomicBool>);

impl Call for Returned {
    fn has_returned(&self) -> bool {
        self.0.load(Relaxed)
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
            0.92.. => open.read().await?,
            0.85.. => open.measure().await?,
            _ if job > 0.85 - scenario.rename => open.rename().await?,
            _ => open.append_some(scenario.think / 2).await?,
        }
    }
}

impl Open {
    /// Opens one of the paths, creating the file if need be.
    pub fn new(mount: &Mount, path: usize) -> Self {
        let world = &mut *mount.sim.world();
        let name = world.ledger.names.entry(path).or_insert(format!("file{path}")).clone();
        let inode = world.server.lookup((TOP, &name)).unwrap_or_else(|_| {
            let inode = world.server.create((TOP, &name)).unwrap();
            world.server.inodes[inode].file = world.ledger.created(&name);
            inode
        });
        world.server.inodes[inode].opens += 1;
        let (file, anchor) = (world.server.inodes[inode].file, world.server.anchor(inode, &name));
        Self { mount: mount.clone(), file, path, inode, anchor, at: world.now }
    }

    pub async fn join(&self) -> Alive<Option<(FileKey, StreamId)>> {
        let (listing, len) = self.mount.sim.with(|world| {
            (world.server.look(self.inode), world.server.visible(self.inode).len() as u64)
        });
        let outcome = match access::reopen(&self.mount.journal(), &listing, len) {
            None => self.mount.command(Command::Open(self.anchor.clone())).await?,
            reopened => reopened,
        };
        Ok(match outcome {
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
        let (mut unsynced, watch) = (Vec::new(), journal.losses.watch());
        'bursts: for _ in 0..sim.with(|world| world.rng.u8(1..4)) {
            for _ in 0..sim.with(|world| world.rng.u8(1..7)) {
                let len = sim.with(|world| world.span(700) as usize);
                loop {
                    match self.write(stream, source, len).await? {
                        Ok(record) => {
                            watch.appended();
                            break unsynced.push(record);
                        }
                        Err(Refusal::Full) => mount.sleep(20 * MILLI).await?,
                        Err(Refusal::Stale) => {
                            journal.close(stream, source.handle, mount.stamp());
                            let Some(joined) = self.join().await? else { return Ok(()) };
                            (key, stream) = joined;
                        }
                        Err(Refusal::Stretched) => unreachable!("it named no offset"),
                        Err(Refusal::Failed(error)) => {
                            // Two calls in pieces can together be more than these small journals hold.
                            let excused = !mount.is_shielded()
                                || error.to_string().contains("unfinished records");
                            assert!(excused, "a write failed without cause: {error}");
                            break 'bursts;
                        }
                    }
                }
                mount.dawdle(8 * MILLI).await?;
            }
            if sim.with(|world| world.chance(0.3)) {
                journal.seal_handle(stream, source.handle, mount.stamp());
                if mount.command(Command::Sync(Some(key))).await?.is_some() {
                    let (world, whole) =
                        (&mut *sim.world(), journal.losses.check(Some(key), &watch).is_ok());
                    world
                        .reached
                        .extend((!whole).then_some("a sync reports records that were set aside"));
                    for record in unsynced.drain(..) {
                        world.ledger.check_synced(record, &world.server, whole);
                    }
                }
            }
            mount.dawdle(pause).await?;
        }
        journal.flush(stream, source, mount.stamp()).unwrap();
        journal.close(stream, source.handle, mount.stamp());
        Ok(())
    }

    /// One `write`, which waits for any other to the file on this node.
    async fn write(
        &self,
        stream: StreamId,
        source: Source,
        len: usize,
    ) -> Alive<Result<usize, Refusal>> {
        let (mount, sim) = (&self.mount, &self.mount.sim);
        while !sim.world().daemons[mount.daemon].writing.insert(self.file) {
            mount.sleep(50 * MILLI).await?;
        }
        let (long, split) =
            sim.with(|it| (it.chance(it.scenario.long), it.chance(it.scenario.split)));
        let outcome = match split {
            _ if long => self.append_until_close(stream, source, len).await?,
            true => self.append_in_pieces(stream, source, len).await?,
            false => self.append(stream, source, len),
        };
        sim.world().daemons[mount.daemon].writing.remove(&self.file);
        Ok(outcome)
    }

    /// Until its last piece is taken, no journal owes the record to the file.
    async fn append_in_pieces(
        &self,
        stream: StreamId,
        source: Source,
        len: usize,
    ) -> Alive<Result<usize, Refusal>> {
        let (mount, sim, journal) = (&self.mount, &self.mount.sim, self.mount.journal());
        let (number, bytes, writer) = self.compose(len);
        let record = Record::new(self.file, mount.node, (self.at, Time::MAX / 2), bytes.clone());
        sim.world().ledger.records.push(Record { wiped: true, ..record });
        let (returned, size) = (Returned::default(), bytes.len().div_ceil(3));
        for (count, piece) in bytes.chunks(size).enumerate() {
            if count > 0 {
                mount
                    .dawdle(
                        sim.with(|world| if world.chance(0.05) { 12 * SECOND } else { 20 * MILLI }),
                    )
                    .await?;
            }
            let call = Box::new(returned.clone());
            let more =
                if piece.ends_with(b"\n") { More::Possible(call) } else { More::Likely(call) };
            let whole = Append::whole(writer, mount.stamp(), piece);
            let mut append = Append { source, continues: count > 0, more, ..whole };
            while let Err(refusal) = journal.append(stream, &mut append) {
                if let Refusal::Failed(error) = &refusal {
                    journal.abandon(stream, &append, error);
                    // The program hears of it from its next call.
                    let _ = journal.flush(stream, source, mount.stamp());
                }
                if refusal != Refusal::Full {
                    return Ok(Err(refusal));
                }
                mount.sleep(20 * MILLI).await?;
                append.stamp = mount.stamp();
            }
        }
        returned.0.store(true, Relaxed);
        let world = &mut *sim.world();
        trace!(world, "node {} APPENDS record {number} to {stream:?}, in pieces", mount.node);
        world.reached.insert("a write comes in pieces");
        world.ledger.records[number] =
            Record::new(self.file, mount.node, (self.at, world.now), bytes);
        Ok(Ok(number))
    }

    /// One record of many writes, which may be longer than the journal. If its rank is killed, it ends with
    /// the last write that returned.
    pub async fn append_until_close(
        &self,
        stream: StreamId,
        source: Source,
        len: usize,
    ) -> Alive<Result<usize, Refusal>> {
        let (mount, sim, journal) = (&self.mount, &self.mount.sim, self.mount.journal());
        let (number, bytes, writer) = self.compose(len * 12);
        let record = Record::new(self.file, mount.node, (self.at, Time::MAX / 2), Vec::new());
        sim.world().ledger.records.push(Record { wiped: true, ..record });
        for piece in bytes.chunks(len + 20) {
            let whole = Append::whole(writer, mount.stamp(), piece);
            let mut append = Append { source, records: Records::Close, ..whole };
            while let Err(refusal) = journal.append(stream, &mut append) {
                if let Refusal::Failed(error) = &refusal {
                    journal.abandon(stream, &append, error);
                    assert!(journal.flush(stream, source, mount.stamp()).is_err());
                }
                if refusal != Refusal::Full {
                    return Ok(Err(refusal));
                }
                mount.sleep(20 * MILLI).await?;
            }
            sim.world().ledger.records[number].bytes.extend(piece);
            mount.dawdle(10 * MILLI).await?;
        }
        journal.flush(stream, source, mount.stamp()).unwrap();
        let world = &mut *sim.world();
        trace!(world, "node {} APPENDS record {number} to {stream:?}, at its close", mount.node);
        let outgrew = bytes.len() as u64 > world.scenario.geometry.capacity();
        world.reached.extend(outgrew.then_some("a record outgrows the journal"));
        world.ledger.records[number] =
            Record::new(self.file, mount.node, (self.at, world.now), bytes);
        Ok(Ok(number))
    }

    /// The next record's number, bytes and writer.
    fn compose(&self, len: usize) -> (usize, Vec<u8>, Writer) {
        let number = self.mount.sim.world().ledger.records.len();
        let writer = Writer { pid: number as u32, task: Some(self.mount.node as u32), job: None };
        (number, format!("{number}:{}\n", "x".repeat(len)).into_bytes(), writer)
    }

    pub fn append(&self, stream: StreamId, source: Source, len: usize) -> Result<usize, Refusal> {
        let (journal, stamp, node) = (self.mount.journal(), self.mount.stamp(), self.mount.node);
        let (number, bytes, writer) = self.compose(len);
        let mut world = self.mount.sim.world();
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
        if let Some(merge) = access::merge_first(&listing, true)
            && mount.command(merge).await?.is_none()
        {
            return Ok(());
        }
        let size = sim.world().server.stat(self.inode).size;
        mount.dawdle(20 * MILLI).await?;
        let listing = sim.world().server.look(self.inode);
        // The daemon opens the fresh inode. The old one may have bytes of an epoch that was undone.
        if listing.has_moved_from(self.anchor.inode) {
            return Ok(());
        }
        let len = listing.visible_len(size);
        mount.dawdle(20 * MILLI).await?;
        let world = sim.world();
        let bytes = world.server.inodes[self.inode].read(0, len as usize);
        let in_reach = world.scenario.climate == Climate::Calm
            || world.ledger.recovered_at.is_some_and(|at| at <= began);
        // Its own rank is always in reach, though a crash can take an epoch back for a while.
        let is_own = |record: &Record| record.node == mount.node && record.dead.is_none();
        let steady = world.scenario.rates.crash == 0.0;
        world.ledger.check_read(self.file, bytes, began, |it| in_reach || (steady && is_own(it)));
        Ok(())
    }

    /// A `stat`.
    async fn measure(&self) -> Alive {
        let (mount, sim, began) = (&self.mount, &self.mount.sim, self.mount.sim.now());
        let listing = sim.world().server.look(self.inode);
        mount.dawdle(20 * MILLI).await?;
        let (mut tally, ask) = access::size(&mount.journal(), &listing);
        if let Some(measure) = ask {
            let Some(Outcome::Measured(measured)) = mount.command(measure).await? else {
                assert!(!mount.is_shielded(), "a stat failed without cause");
                return Ok(());
            };
            tally = measured;
        }
        let world = &mut *sim.world();
        let merged = world.server.visible(self.inode).len();
        world.reached.extend(tally.unmerged.then_some("a size counts unmerged records"));
        let ahead = access::is_ahead(&tally, &world.server.look(self.inode));
        let size = if ahead { merged.max(tally.len as usize) } else { merged };
        // It may have moved to a fresh inode, which the daemon would follow.
        if !world.server.look(self.inode).has_moved_from(self.anchor.inode) {
            let in_reach = world.scenario.climate == Climate::Calm;
            world.ledger.check_size(self.file, size, began, in_reach);
        }
        Ok(())
    }

    async fn edit(&self) -> Alive {
        let editor = (self.file, self.mount.daemon);
        match self
            .mount
            .sim
            .with(|world| world.ledger.begin_edit(editor, &mut world.rng, world.now))
        {
            Some((number, change)) => self.make(number, change).await.map(drop),
            None => Ok(()),
        }
    }

    /// Says whether the call succeeded.
    pub async fn apply(&self, change: Change) -> Alive<bool> {
        let Self { mount, file, .. } = self;
        let number =
            mount.sim.with(|world| world.ledger.begin(*file, mount.daemon, change, world.now));
        self.make(number, change).await
    }

    async fn make(&self, number: usize, change: Change) -> Alive<bool> {
        let (mount, sim) = (&self.mount, &self.mount.sim);
        let before = sim.world().server.look(self.inode);
        let (edit, is_epoch) = match change {
            Change::Truncate(len) => {
                (Edit::Truncate(len as u64), access::truncation_is_epoch(&before))
            }
            Change::Overwrite(offset, byte) => (
                Edit::Overwrite { offset: offset as u64, bytes: vec![byte].into() },
                access::write_is_epoch(&before),
            ),
            Change::Unlink => unreachable!("not an edit"),
        };
        let mut outcome = Outcome::Unmanaged;
        if is_epoch {
            let command = Command::Edit(self.anchor.clone(), edit);
            let Some(answer) = mount.command(command).await? else { return Ok(false) };
            outcome = answer;
            let world = sim.world();
            let named = !world.ledger.files[self.file].is_removed();
            let unmanaged = access::is_unmanaged(&before, &world.server.look(self.inode), named);
            assert!(outcome == Outcome::Done || unmanaged, "a file with state was edited directly");
        }
        if outcome == Outcome::Unmanaged {
            mount.dawdle(2 * SECOND).await?;
            self.make_directly(change, is_epoch || before.head().is_none());
        }
        sim.with(|world| world.ledger.end_edit(self.file, number, world.now));
        let len = sim.world().server.stat(self.inode).size;
        if let Change::Overwrite(offset, _) = change
            && !is_epoch
            && (offset as u64) < access::indexed_len(&before, len)
        {
            sim.world().reached.insert("a file at rest is overwritten directly");
            let edit = Edit::Overwritten { offset: offset as u64, len: 1 };
            mount.command(Command::Edit(self.anchor.clone(), edit)).await?;
        }
        Ok(true)
    }

    /// A file that was found `stateless` may have had its first append since.
    fn make_directly(&self, change: Change, stateless: bool) {
        let world = &mut *self.mount.sim.world();
        if world.ledger.files[self.file].is_removed() {
            return;
        }
        // An edit that takes nothing away is as good as one that came before the first append.
        let (listing, inode) =
            (world.server.look(self.inode), &mut world.server.inodes[self.inode]);
        if stateless && listing.head().is_some() && !inode.bytes.is_empty() {
            world.reached.insert("a direct edit races with the first append");
            world.ledger.files[self.file].tampered = true;
        }
        match change {
            Change::Truncate(len) => inode.resize(len, true),
            Change::Overwrite(offset, byte) => inode.write(offset, &[byte], true),
            Change::Unlink => {}
        }
        world.watch();
        // That looks away during an epoch which a crash could undo.
        if let Change::Overwrite(offset, byte) = change {
            world.ledger.files[self.file]
                .shown
                .get_mut(offset)
                .into_iter()
                .for_each(|it| *it = byte);
        }
    }

    /// Waits until the file is not being moved to a fresh inode, and says whether it is still as it was opened.
    async fn await_move(&self) -> Alive<bool> {
        let listing = self.mount.sim.world().server.look(self.inode);
        match access::moving(&listing).and(access::merge_first(&listing, false)) {
            Some(merge) => self.mount.command(merge).await.map(|_| false),
            None => Ok(true),
        }
    }

    /// Users then either follow the file, or start another under its old name.
    pub async fn rename(&self) -> Alive {
        if self.await_move().await? {
            let world = &mut *self.mount.sim.world();
            let new = format!("file{}.{}", self.path, world.serial());
            let old = std::mem::replace(&mut world.ledger.files[self.file].path, new.clone());
            trace!(world, "node {} RENAMES {old} to {new}", self.mount.node);
            world.server.rename((TOP, &old), (TOP, &new)).unwrap();
            if world.chance(0.8) {
                world.ledger.names.insert(self.path, new);
            }
        }
        Ok(())
    }

    pub async fn unlink(self) -> Alive {
        let (mount, file) = (self.mount.clone(), self.file);
        if !self.await_move().await? {
            return Ok(());
        }
        let (listing, number) = mount.sim.with(|world| {
            let path = str::from_utf8(&self.anchor.path).unwrap();
            trace!(world, "node {} UNLINKS {path}", mount.node);
            let listing = world.server.look(self.inode);
            world.server.remove((TOP, path)).unwrap();
            (listing, world.ledger.begin(file, mount.daemon, Change::Unlink, world.now))
        });
        drop(self);
        if let Some(removal) = access::after_unlink(&listing)
            && mount.command(removal).await?.is_none()
        {
            return Ok(());
        }
        mount.sim.with(|world| world.ledger.end_edit(file, number, world.now));
        Ok(())
    }
}
