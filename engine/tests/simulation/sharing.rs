//! Users of the shared-pointer family. Each node is one task of every round, and takes from one queue.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{join, join_all};
use plaitfs_engine::backing::{Op, Output};
use plaitfs_engine::format::Writer;
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::listing::Listing;
use plaitfs_engine::pointer::{Driver, Pointer};
use plaitfs_engine::protocol::{Command, Outcome, PartStep, Seat, Want};
use plaitfs_engine::store::Disk;
use plaitfs_engine::{Error, RankId, Result, Stamp};
use rustix::io::Errno;

use crate::daemon::{Alive, Mount, Sim};
use crate::ledger::{Ledger, Record};
use crate::scenario::Climate;
use crate::user::Open;
use crate::world::{MILLI, SECOND, Step, Time, World, trace};

/// Tasks start their rounds at about the multiples of this.
const PERIOD: Time = 700 * MILLI;

/// A record that is a task's part.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub began: Time,
    pub last: bool,
    /// The record before it is its task's part of the round before.
    pub follows: bool,
    /// Its task was told that the round failed.
    pub refused: bool,
}

/// Numbers the records of an index. A run has one writer, whose process id is its first part's number.
#[derive(Default)]
pub struct Numbering(BTreeMap<usize, usize>);

impl Numbering {
    pub fn next(&mut self, ledger: &Ledger, writer: Writer) -> usize {
        let first = writer.pid as usize;
        if ledger.records[first].part.is_none() {
            return first;
        }
        *self.0.entry(first).and_modify(|last| *last += 1).or_insert(first)
    }
}

/// What has become of the queue's bytes.
#[derive(Default)]
pub struct Taken {
    /// With the task, if it was an ordered read.
    ranges: Vec<(Range<u64>, Option<usize>)>,
    /// Calls that may have moved the pointer, and gave nothing.
    unsure: usize,
}

fn queue() -> Pointer {
    Pointer::of(1 << 40, Birth::Time(1), &Listing::default())
}

fn is_uncertain(error: &Error) -> bool {
    error.errno() == Errno::INPROGRESS
}

impl Disk for Mount {
    async fn perform(&self, op: Op) -> Result<Output> {
        let (sender, result) = oneshot::channel();
        self.sleep(0).await.map_err(|_| Errno::SHUTDOWN)?;
        self.sim.with(|world| {
            // Far from the numbers that the rank gives its own operations.
            let id = u64::MAX - world.serial();
            world.daemons[self.daemon].operations.insert(id, sender);
            world.schedule(0, Some(self.daemon), Step::Resolve(id, op));
        });
        result.await.map_err(|_| Errno::SHUTDOWN)?
    }
}

impl Driver for Mount {
    async fn jitter(&self, limit: Duration) -> Result<()> {
        Ok(self.dawdle(limit.as_nanos() as Time).await.map_err(|_| Errno::SHUTDOWN)?)
    }

    fn random(&self) -> u64 {
        self.sim.world().rng.u64(..)
    }

    fn rank(&self) -> RankId {
        self.sim.world().daemons[self.daemon].id
    }

    fn resend_clock(&self) -> Option<Stamp> {
        Some(self.stamp())
    }
}

/// Takes, and joins rounds, until `until`.
pub async fn share(mount: &Mount, until: Time) -> Alive {
    let sim = &mount.sim;
    let taker = async {
        while sim.now() < until {
            take(mount).await;
            mount.sleep(PERIOD - sim.now() % PERIOD).await?;
        }
        Ok(())
    };
    let task = async {
        while sim.now() + PERIOD < until {
            mount.sleep(PERIOD - sim.now() % PERIOD).await?;
            let (reads, timeout) =
                (sim.now() / PERIOD % 3 == 0, sim.world().rng.i64(0..4 * SECOND));
            mount.dawdle(200 * MILLI).await?;
            if reads {
                read(mount, timeout).await
            } else {
                write_run(mount, timeout, &sim.with(draw_run)).await
            }?;
        }
        Ok(())
    };
    let (taken, joined): (Alive, Alive) = join(taker, task).await;
    taken.and(joined)
}

/// The lengths of a task's parts. In some periods all the tasks have several, or short ones that are carried.
fn draw_run(world: &mut World) -> Vec<usize> {
    let period = world.now / PERIOD;
    let count = if period % 2 == 0 || world.chance(0.3) { world.rng.usize(2..5) } else { 1 };
    let longest = if period % 4 < 2 || world.chance(0.3) { 4 } else { 700 / count as Time };
    (0..count).map(|_| world.span(longest) as usize).collect()
}

/// Once the faults are over, every call must succeed.
pub async fn share_at_last(mount: &Mount) -> Alive {
    assert!(take(mount).await, "a take failed without cause");
    assert!(write(mount, 30 * SECOND, 500).await?, "an ordered write failed without cause");
    assert!(read(mount, 30 * SECOND).await?, "an ordered read failed without cause");
    Ok(())
}

/// Two tasks write parts that take many deadlines. Gives what each rank has written to the file.
pub async fn long_round(sim: Sim) -> Vec<u64> {
    sim.world().ledger.recovered_at = Some(0);
    let tasks = (0..2).map(async |node| {
        let mount = Mount::launch(&sim, node);
        mount.start().await?.await?;
        assert!(write(&mount, 30 * SECOND, 120_000).await?, "the round failed");
        Alive::Ok(mount.status().counters.aggregated_bytes)
    });
    join_all(tasks).await.into_iter().map(Result::unwrap).collect()
}

pub async fn take(mount: &Mount) -> bool {
    mount.sim.world().ledger.taken.unsure += 1;
    let len = mount.sim.world().rng.u64(1..100);
    let taking = async {
        queue().claim(mount, async |start, _| Ok(start + len)).await?.confirm(mount).await
    };
    let Ok(range) = taking.await else { return false };
    assert_eq!(range.end - range.start, len);
    mount.sim.world().hand_out(range, None);
    true
}

fn seat(mount: &Mount) -> Seat {
    Seat {
        group: String::new(),
        task: mount.node as u32,
        tasks: mount.sim.world().nodes.len() as u32,
    }
}

/// Sometimes cancels the step, unless the faults are over.
async fn attend(mount: &Mount, part: u64, step: PartStep) -> Alive<Result<Outcome>> {
    let cancel = async {
        if mount.sim.with(|world| world.ledger.recovered_at.is_none() && world.chance(0.05)) {
            mount.sleep(MILLI).await?;
            mount.dawdle(200 * MILLI).await?;
            mount.command(Command::Part(part, PartStep::Cancel)).await?;
        }
        Alive::Ok(())
    };
    let outcome = join(mount.attempt(Command::Part(part, step)), cancel).await.0?;
    if let (Err(error), Climate::Calm) = (&outcome, mount.sim.world().scenario.climate) {
        let expected = matches!(error.errno(), Errno::TIMEDOUT | Errno::CANCELED | Errno::NOENT);
        assert!(expected, "a round failed without cause: {error}");
    }
    Ok(outcome)
}

async fn read(mount: &Mount, timeout: Time) -> Alive<bool> {
    let (part, want) = mount.sim.with(|world| (world.serial(), world.rng.u64(1..100)));
    let (seat, timeout) = (seat(mount), Duration::from_nanos(timeout as u64));
    let Ok(era) = queue().establish(mount).await else { return Ok(false) };
    mount.sim.world().ledger.taken.unsure += 1;
    let step = PartStep::Read {
        seat,
        timeout,
        pointer: queue(),
        want: Some(Want { bytes: want, era }),
        len: u64::MAX,
    };
    match attend(mount, part, step).await? {
        Ok(Outcome::Range { start, end }) => {
            assert_eq!(end - start, want);
            mount.sim.world().hand_out(start..end, Some(mount.node));
            return Ok(true);
        }
        Err(error) if !is_uncertain(&error) => mount.sim.world().ledger.taken.unsure -= 1,
        _ => {}
    }
    Ok(false)
}

pub async fn write(mount: &Mount, timeout: Time, len: usize) -> Alive<bool> {
    write_run(mount, timeout, &[len]).await
}

/// Offers a part for each of several rounds. Says whether any has landed.
async fn write_run(mount: &Mount, timeout: Time, lens: &[usize]) -> Alive<bool> {
    let (sim, open) = (&mount.sim, Open::new(mount, 0));
    let Some((key, stream)) = open.join().await? else { return Ok(false) };
    let (part, first) = sim.with(|world| (world.serial(), world.ledger.records.len()));
    let record = |(number, len): (usize, &usize)| {
        let (world, bytes) = (&mut *sim.world(), format!("{number}:{}\n", "p".repeat(*len)));
        let (last, follows) = (mount.node + 1 == world.nodes.len(), number > first);
        let part = Part { began: world.now, last, follows, refused: false };
        world.ledger.records.push(Record::part(open.file, mount.node, part, bytes.clone().into()));
        bytes.into_bytes()
    };
    let parts: Vec<_> = (first..).zip(lens).map(record).collect();

    let divide = PartStep::Divide(parts.iter().map(|part| part.len() as u32).collect());
    let mut steps = Vec::from_iter((parts.len() > 1).then_some(divide));
    let mut blocks: Vec<_> = parts.concat().chunks(300).map(|it| it.to_vec().into()).collect();
    let rest = blocks.pop().expect("no part is empty");
    steps.extend(blocks.into_iter().map(PartStep::Stage));
    let mut outcome = Ok(Outcome::Done);
    for step in steps {
        if outcome.is_ok() {
            outcome = mount.attempt(Command::Part(part, step)).await?;
        }
    }
    if outcome.is_ok() {
        let (seat, timeout) = (seat(mount), Duration::from_nanos(timeout as u64));
        let writer = Writer { pid: first as u32, task: None, job: None };
        let step = PartStep::Write { rest, seat, timeout, key, stream, writer };
        outcome = attend(mount, part, step).await?;
    }
    mount.journal().close(stream, u64::MAX - part, mount.stamp());

    let world = &mut *sim.world();
    trace!(world, "node {} hears of PARTS {first}+{}: {outcome:?}", mount.node, lens.len());
    let landed = match &outcome {
        Ok(Outcome::Range { start: 0, end }) if (1..=lens.len() as u64).contains(end) => {
            *end as usize
        }
        Ok(other) => panic!("a run of {} parts ended as {other:?}", lens.len()),
        Err(error) if is_uncertain(error) => return Ok(false),
        Err(_) => 0,
    };
    if landed > 1 {
        world.reached.insert("several rounds land in one epoch");
    }
    let file = &world.ledger.files[open.file];
    for number in (first..first + lens.len()).filter(|_| file.is_followed()) {
        let record = &mut world.ledger.records[number];
        if number < first + landed {
            // A truncation drops an epoch that cannot be written as if it had been.
            let dropped = file.cuts().any(|cut| cut.reach().is_some_and(|it| record.opened < it));
            assert!(record.shown.is_some() || dropped, "part {number} is not in its file");
        } else {
            assert!(record.shown.is_none(), "part {number} of a failed round has landed");
            record.part.as_mut().expect("it is a part").refused = true;
        }
    }
    Ok(outcome.is_ok())
}

impl World {
    fn hand_out(&mut self, range: Range<u64>, task: Option<usize>) {
        trace!(self, "bytes {range:?} are HANDED to {task:?}");
        let Taken { ranges, unsure } = &mut self.ledger.taken;
        let overlaps =
            |(other, _): &(Range<u64>, _)| other.start < range.end && range.start < other.end;
        assert!(!ranges.iter().any(overlaps), "bytes {range:?} were handed out twice");
        ranges.push((range, task));
        *unsure -= 1;
    }

    pub fn audit_taken(&mut self) {
        let Taken { ranges, unsure } = &mut self.ledger.taken;
        ranges.sort_by_key(|(range, _)| range.start);
        let (mut end, mut next_task, mut gaps) = (0, None, 0);
        for (range, task) in ranges.iter() {
            gaps += usize::from(range.start > end);
            let in_order = range.start > end
                || next_task.map_or(task.unwrap_or(0) == 0, |next| *task == Some(next));
            assert!(in_order, "the share {range:?} is out of task order");
            (end, next_task) =
                (range.end, task.map(|task| task + 1).filter(|next| *next < self.nodes.len()));
        }
        assert!(gaps <= *unsure, "{gaps} ranges were dropped, but only {unsure} calls failed");
    }
}
