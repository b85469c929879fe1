//! The first half of an epoch: cuts, divides, and has builders stage their shares. It changes nothing that
//! a frame names, so it can run while the epoch before is being written.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::future::join_all;
use rustix::io::Errno;

use super::phases::{Halt, Staged};
use super::requests::Wishes;
use super::rounds::{Plan, plan};
use crate::env::Env;
use crate::epoch::{Division, Heard, Input, Limits, Proposed, Standing, divide};
use crate::format::frame::{EditId, Work};
use crate::peers::tree::{self, Reached, scatter};
use crate::peers::unexpected;
use crate::wire::rounds::{Part, Placing, lost_task};
use crate::wire::{ByTime, Cut, Leg, Order, Reply, Request, Terms};
use crate::{Date, Error, File, RankId, Result, Stamp};

/// In a crowd, builders write their index entries in turn, and each may collect from every member.
const MAX_BUILDERS: usize = 16;
/// However many streams there are, each may sum up this many records.
const MIN_RECORDS: u64 = 64;
/// About how many digests a cut brings in, beyond one for each stream.
const MAX_DIGESTS: u64 = 128;
/// How many times an epoch's limits one range may turn out to have, before its builder ends the epoch.
const LEEWAY: u64 = 2;
/// Bytes that come with the answers to a cut make at most one part in this many of a block.
const INLINE_PARTS: u64 = 8;
const MAX_HALVINGS: u32 = 12;

pub struct Preparer {
    env: Rc<Env>,
    file: File,
    /// No record that is merged so far is newer than this.
    newest: Stamp,
    /// See `Progress`. This is of the last append that was staged.
    complete_to: Stamp,
    /// The latest `mtime` that it has given an epoch.
    date: Option<Date>,
    /// Epochs are halved each time that the backing has no room to stage one.
    halvings: u32,
    /// Appends that builders have failed: in all, and since one that they have not.
    setbacks: (u32, u32),
}

impl Preparer {
    pub fn new(env: Rc<Env>, file: File) -> Self {
        let newest = env.runtime.now();
        Self { env, file, newest, complete_to: newest, date: None, halvings: 0, setbacks: (0, 0) }
    }

    /// Learns whether there was room to stage an append.
    pub fn note_room(&mut self, enough: bool) {
        self.halvings =
            self.halvings.saturating_add_signed(if enough { -1 } else { 3 }).min(MAX_HALVINGS);
    }

    /// Asks every member what it has up to one moment, and brings the membership up to date.
    pub async fn cut(
        &self,
        proposed: &mut Proposed,
        wishes: Wishes,
        mut terms: Terms,
    ) -> Vec<Input> {
        let (peers, file, known) = (&self.env.peers, self.file, proposed.state.members.len());
        (proposed.progress.cut, proposed.progress.complete_to) = (wishes.cut, wishes.at);
        let resumed = proposed.join(&wishes.joins);
        terms.seal_held |= wishes.edit;
        terms.hurry |= wishes.edit || wishes.dismiss || proposed.progress.removed;
        terms.crowd = proposed.state.members.len() > self.env.settings.tree.threshold;

        let blank = || Cut { file, until: wishes.at, streams: Vec::new(), terms, fence: None };
        let mut cuts: BTreeMap<_, _> =
            wishes.joins.iter().map(|(_, from)| (*from, blank())).collect();
        for member in &proposed.state.members {
            cuts.entry(member.holder).or_insert_with(blank).streams.push(member.into());
            if resumed.contains_key(&member.stream) {
                peers.suspect(member.holder, Some(file.key));
            }
        }
        for writer in &proposed.state.unconfirmed {
            let fence = &mut cuts.entry(writer.rank).or_insert_with(blank).fence;
            *fence = Some(writer.epoch).max(*fence);
        }
        let heard = self.ask_all(&cuts, wishes.at, terms).await;
        let absent = cuts.keys().filter(|rank| wishes.settle && !heard.contains_key(rank));
        join_all(absent.map(|rank| peers.check_card(*rank))).await;
        proposed.hear(heard, (known, &resumed), |rank| peers.has_departed(rank), self.newest)
    }

    /// Each hop moves the cut's time on by its own doubt of the next clock.
    async fn ask_all(
        &self,
        cuts: &BTreeMap<RankId, Cut>,
        at: Stamp,
        terms: Terms,
    ) -> BTreeMap<RankId, Heard> {
        let (Env { me, peers, .. }, mut heard) = (&*self.env, BTreeMap::new());
        let mut ranks: Vec<RankId> = cuts.keys().copied().collect();
        // A second try is for the ranks whose replies show that a clock on the way has jumped.
        for _ in 0..2 {
            let leg = |to: &RankId| Leg { to: *to, request: Request::Cut(cuts[to].clone()) };
            let outcomes = tree::call_all(peers, ranks.iter().map(leg).collect(), *me).await;
            for (rank, outcome) in std::mem::take(&mut ranks).into_iter().zip(outcomes) {
                let Ok(Reached { via, clock, reply }) = outcome else { continue };
                let Reply::Cut { until, streams, quiet, withheld } = reply else { continue };
                let (earliest, latest) = clock.to_theirs(at);
                if until < earliest {
                    ranks.push(rank);
                    continue;
                }
                // Records past the cut would overtake those of others, but sealed ones cannot wait.
                let until = if terms.seal_held { until } else { until.min(latest) };
                if via != rank {
                    peers.note_relayed_error(via, clock.error().max(until.since(earliest) / 2));
                }
                heard.insert(rank, Heard { clock, until, streams, quiet, withheld });
            }
        }
        heard
    }

    /// Adds the members' records to an epoch, staged and ready to be decided.
    pub async fn append(&mut self, mut proposed: Proposed, wishes: Wishes) -> Result<Staged, Halt> {
        let (env, members) = (self.env.clone(), proposed.state.members.len().max(1));
        let settings = &env.settings;
        let (crowd, most) =
            (members > settings.tree.threshold, settings.builders.min(MAX_BUILDERS));
        let bytes = (settings.epoch_bytes >> self.halvings).max(1);
        let unit = Limits { bytes, records: settings.epoch_records };
        // The cut of a crowd costs more, so its epochs have that much for each builder.
        let limits = |builders: usize| unit.times(if crowd { builders as u64 } else { 1 });
        // Some members may have far more than their part. In a crowd that evens out.
        let records = limits(most).records / if crowd { members as u64 } else { 1 };
        let each = Limits { bytes, records: records.max(MIN_RECORDS) };
        let grain =
            (bytes * members as u64 / MAX_DIGESTS).max(settings.stripe.max(settings.block / 4));
        let inline = if crowd { 0 } else { settings.block / INLINE_PARTS / members as u64 };
        let terms = Terms { limits: Some(each), grain, inline, ..Terms::default() };
        let inputs = self.cut(&mut proposed, wishes, terms).await;

        let builders = self.builders(&inputs, crowd, most);
        let (len, limits, sizes) =
            (proposed.state.len, limits(builders.len()), (settings.stripe, grain));
        let Division { ranges, horizon } = divide(&inputs, len, &builders, limits, sizes);
        let (mut orders, mut sequence) = (BTreeMap::new(), Vec::new());
        // Each builder's keeper is the next, so that they share the load.
        let holders = inputs.iter().map(|input| input.holder);
        let keeper = |builder| {
            let later = builders.iter().copied().skip_while(|rank| *rank != builder);
            later.chain([env.me]).chain(holders.clone()).find(|rank| *rank != builder)
        };
        for (builder, range, members) in ranges {
            let order = orders.entry(builder).or_insert_with(|| ByTime {
                file: self.file,
                epoch: proposed.state.epoch,
                to_wall: env.journal.host().wall_offset,
                limits: unit.times(LEEWAY),
                inline: if crowd && builder != env.me { 0 } else { settings.block },
                keeper: keeper(builder),
                ranges: Vec::new(),
            });
            order.ranges.push(range);
            sequence.push((builder, members));
        }
        let number = |builder| orders.range(..builder).count();
        let sequence =
            sequence.into_iter().map(|(builder, members)| (number(builder), members)).collect();
        let orders =
            orders.into_iter().map(|(builder, order)| (builder, Order::ByTime(order))).collect();
        match self.commission(proposed, orders, sequence).await {
            Ok((mut staged, left_out)) => {
                self.setbacks.1 = 0;
                staged.proposed.account(&inputs, left_out.or(horizon));
                self.date = self.date.max(staged.proposed.date);
                staged.proposed.date = staged.proposed.date.and(self.date);
                self.complete_to = staged.proposed.progress.complete_to;
                Ok(staged)
            }
            Err((_, error)) => {
                self.setbacks = (self.setbacks.0.wrapping_add(1), self.setbacks.1 + 1);
                Err(Halt::Retry(error))
            }
        }
    }

    /// The owner comes first, and then the ranks that have the most bytes. A crowd's owner has enough to
    /// do, and uses the same ranks each time, so that they keep their connections. After failures the
    /// owner builds alone: it has just reached every member.
    fn builders(&self, inputs: &[Input], crowd: bool, most: usize) -> Vec<RankId> {
        let (me, (setbacks, in_a_row)) = (self.env.me, self.setbacks);
        // A rank that has closed the file may be about to leave.
        let stays = |input: &Input| input.summary.standing == Standing::Open || input.bytes() > 0;
        let mut bytes = BTreeMap::<RankId, u64>::new();
        for input in inputs.iter().filter(|it| stays(it) && !self.env.peers.is_sick(it.holder)) {
            *bytes.entry(input.holder).or_default() += input.bytes();
        }
        bytes.remove(&me);
        if bytes.is_empty() || in_a_row > u32::from(crowd) {
            return vec![me];
        }
        let salt = !(self.file.key.0 as u32).wrapping_add(setbacks);
        let mut ranks: Vec<RankId> = bytes.keys().copied().collect();
        ranks.sort_by_cached_key(|rank| {
            Reverse(if crowd { scatter(*rank, salt) } else { bytes[rank] })
        });
        (!crowd).then_some(me).into_iter().chain(ranks).take(most).collect()
    }

    /// Adds ordered rounds, which come after all that the last cut has merged.
    pub async fn round(
        &mut self,
        mut proposed: Proposed,
        id: EditId,
        parts: &[Part],
    ) -> Result<Staged> {
        let (state, time) = (&mut proposed.state, self.newest.max(self.complete_to));
        let (file, epoch, previous) = (self.file, state.epoch, state.edits.last().copied());
        let (offset, wall_time) = (state.len, time.shifted(self.env.journal.host().wall_offset).0);
        let rounds = parts.iter().map(|part| part.lens.len() as u32).min().unwrap_or(0);
        let placing = Placing { file, epoch, id, previous, offer: 0, rounds, offset, wall_time };
        state.remember(id);
        let Plan { orders, tasks, sequence } = plan(&self.env, placing, parts).await?;
        let sequence = sequence.into_iter().map(|order| (order, Vec::new())).collect();
        let staged = self.commission(proposed, orders, sequence).await;
        let (mut staged, _) = staged.map_err(|(order, cause)| lost_task(tasks[order], &cause))?;
        if staged.proposed.work != Work::None {
            self.newest = time;
            for member in &mut staged.proposed.state.members {
                member.missed |= self.env.peers.is_suspected(member.holder);
            }
        }
        Ok(staged)
    }

    /// The one way to make an append. `sequence` has, for each share in file order, the position of its
    /// order and of its members. Also gives the time from which a builder's limit left records out. A
    /// failure comes with the position of its order.
    async fn commission(
        &mut self,
        proposed: Proposed,
        orders: Vec<(RankId, Order)>,
        sequence: Vec<(usize, Vec<usize>)>,
    ) -> Result<(Staged, Option<Stamp>), (usize, Error)> {
        let peers = &self.env.peers;
        let call =
            async |(rank, order)| (rank, peers.call(rank, Request::Build(Box::new(order))).await);
        let (mut built, mut failure) = (Vec::new(), None::<(usize, Error)>);
        for (number, (rank, reply)) in (0..).zip(join_all(orders.into_iter().map(call)).await) {
            let error = match reply {
                Ok(Reply::Built { ticket, shares }) => {
                    built.push((rank, ticket, shares.into_iter()));
                    continue;
                }
                Ok(Reply::Unfetched(holder)) => {
                    // The next cut finds out whether the holder is to blame.
                    peers.doubt(holder);
                    Error::new(Errno::IO, format!("rank {rank:?} cannot reach rank {holder:?}"))
                }
                Ok(reply) => unexpected(&reply),
                Err(error) if error.is_silence() => Error::new(Errno::IO, error.to_string()),
                Err(error) => error,
            };
            failure = failure.filter(|(_, error)| error.is_no_space()).or(Some((number, error)));
        }

        let (mut staged, mut newest, mut left_out) = (Staged::from(proposed), self.newest, None);
        for (number, members) in sequence {
            if failure.is_some() || left_out.is_some() {
                break;
            }
            let (rank, ticket, shares) = &mut built[number];
            let fits = shares.next().is_some_and(|share| {
                let first_use = ticket.take_if(|_| share.rows.is_some());
                staged.builders.extend(first_use.map(|ticket| (*rank, ticket)));
                (newest, left_out) = (newest.max(share.newest.unwrap_or(newest)), share.left_out);
                staged.proposed.append(&members, share)
            });
            let changed = || Error::new(Errno::IO, "a stream changed while it was being merged");
            failure = (!fits).then(|| (number, changed()));
        }
        for (rank, ticket, _) in built {
            ticket.inspect(|unused| peers.tell(rank, Request::Discard(*unused)));
        }
        if let Some(failure) = failure {
            staged.withdraw(&self.env);
            return Err(failure);
        }
        self.newest = newest;
        Ok((staged, left_out))
    }
}
