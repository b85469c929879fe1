//! The builder: collects its shares of an epoch from the journals, stages or keeps them, and writes them when told.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::{join, join_all};
use rustix::io::Errno;

use crate::env::Env;
use crate::epoch::{Fetched, Layout, Packed, Range, Rows, Share, Slice, Source, interleave};
use crate::format::envelope::Enveloped;
use crate::format::frame::{Block, Pin, Unstaged};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::Item;
use crate::peers::{tree, unexpected};
use crate::stage::{Reserved, Zone};
use crate::store::{Op, Output};
use crate::wire::{ByTime, Leg, Reply, Request, Ticket};
use crate::{Epoch, Error, File, RankId, Result};

/// Whole blocks' worth of bytes that are written to the main file with one sync.
const BLOCKS_PER_WRITE: u64 = 4;
/// An owner's own shares of up to this much are staged with the frame, which saves a sync.
const MAX_DEFERRED: u64 = 256 << 10;
/// Bytes that come with their records, which saves a call, make at most one part in this many of a block.
const PREFETCH_PARTS: u64 = 4;

enum Failure {
    Silent(RankId),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// One order, while it is being carried out.
struct Build<'a> {
    env: &'a Env,
    owner: RankId,
    order: &'a ByTime,
    reserved: Reserved,
}

/// A block, with the position of its range and with what was fetched for that.
type Plan = (usize, Layout, Rc<[Fetched]>);

pub async fn build(env: &Env, owner: RankId, order: &ByTime) -> Result<Reply> {
    if env.runtime.is_leaving() && owner != env.me {
        return Err(Error::new(Errno::AGAIN, "the builder is shutting down"));
    }
    let reserved = env.stage.reserve(order.file, order.epoch, order.epoch);
    let ticket = reserved.ticket;
    let failure = match (Build { env, owner, order, reserved }).stage().await {
        Ok(shares) => return Ok(Reply::Built { ticket: Some(ticket), shares }),
        Err(failure) => failure,
    };
    env.stage.discard(ticket);
    env.stage.shrink().await;
    match failure {
        Failure::Silent(rank) => Ok(Reply::Unfetched(rank)),
        Failure::Other(error) => Err(error),
    }
}

impl Build<'_> {
    async fn stage(self) -> Result<Vec<Share>, Failure> {
        let Self { env, order, ref reserved, .. } = self;
        let allocate = |offset, bytes| reserved.allocate(Zone::Data, offset, bytes);
        let (mut shares, mut plans, mut entries) = (Vec::new(), Vec::new(), Vec::new());
        let fetches = join_all(order.ranges.iter().map(|range| self.fetch(range))).await;
        for (range, fetch) in order.ranges.iter().zip(fetches) {
            let (mut fetched, sizes) =
                (fetch?, (order.limits, env.settings.block, env.settings.large));
            let (mut share, batch, layouts) =
                interleave(range, &fetched, (order.epoch, order.to_wall), sizes);
            let entry = Bytes::from(Entry::Batch(batch).encode());
            share.rows = match entry.len() as u64 {
                _ if layouts.is_empty() => None,
                len if len <= order.inline => Some(Rows::Inline(entry)),
                _ => Some(Rows::Staged(entries.push_mut(allocate(0, entry).await?).block)),
            };
            fetched.iter_mut().for_each(|fetched| fetched.records = Packed::default());
            let fetched: Rc<[Fetched]> = fetched.into();
            plans.extend(layouts.into_iter().map(|layout| (shares.len(), layout, fetched.clone())));
            shares.push(share);
        }

        let len: u64 = plans.iter().map(|(_, layout, _)| layout.bytes()).sum();
        let defers = self.owner == env.me && len <= MAX_DEFERRED;
        let stage_group = async |(group, len): (&[Plan], u64)| {
            let _memory = env.stage.buffers.acquire(len).await;
            let (mut blocks, mut fillings) = (Vec::new(), Vec::new());
            let collected = group.iter().map(async |plan| {
                let bytes = self.collect(plan).await?;
                Ok::<_, Failure>((self.spare(plan, &bytes).await?, bytes))
            });
            for ((_, layout, _), collected) in group.iter().zip(join_all(collected).await) {
                let ((unstaged, bytes), offset) = (collected?, layout.offset);
                let block = match unstaged {
                    Some(_) => Block::new(offset, &bytes, env.me, Block::NOWHERE),
                    None => fillings.push_mut(allocate(offset, bytes).await?).block,
                };
                blocks.push((block, unstaged));
            }
            if !defers {
                env.stage.fill(&std::mem::take(&mut fillings)).await?;
            }
            Ok::<_, Failure>((blocks, fillings))
        };
        let groups = groups(&plans, |(_, layout, _)| layout.bytes(), env.settings.block);

        let (staged, indexed) =
            join(join_all(groups.map(stage_group)), env.stage.fill(&entries)).await;
        let (blocks, deferred): (Vec<_>, Vec<_>) = staged.into_iter().collect::<Result<_, _>>()?;
        indexed?;
        for ((share, ..), (block, unstaged)) in plans.iter().zip(blocks.concat()) {
            shares[*share].blocks.push(block);
            shares[*share].unstaged.extend(unstaged);
        }
        let blocks = shares.iter().flat_map(|share| &share.blocks).copied().collect();
        self.reserved.set_share(blocks, deferred.concat());
        Ok(shares)
    }

    /// Spares a block the stage log, if it is to be written once and two ranks have room for it.
    async fn spare(&self, plan: &Plan, bytes: &Bytes) -> Result<Option<Unstaged>, Failure> {
        let (Self { env, order, reserved, .. }, (range, layout, _)) = (self, plan);
        let Slice { source, from: position, .. } = layout.slices[0];
        let Source { holder, window, .. } = order.ranges[*range].sources[source];
        let keeper = order.keeper.filter(|_| holder == env.me).unwrap_or(env.me);
        let at =
            Unstaged { offset: layout.offset, holder, stream: window.stream, position, keeper };
        if !layout.once || !reserved.keep_copy(&at, bytes) {
            return Ok(None);
        }
        if keeper == env.me {
            return Ok(Some(at));
        }
        let keep = Request::Keep(order.file, order.epoch, at, bytes.clone());
        match env.peers.call(keeper, keep).await {
            Err(error) if error.is_silence() => Err(Failure::Silent(keeper)),
            reply => Ok(reply.is_ok().then_some(at)),
        }
    }

    /// The replies may come through a tree, which leaves the owner out.
    async fn ask_holders(&self, legs: Vec<Leg>) -> Result<Vec<Reply>, Failure> {
        let holders: Vec<_> = legs.iter().map(|leg| leg.to).collect();
        let outcomes = tree::call_all(&self.env.peers, legs, self.owner).await;
        let reply = |(holder, outcome): (_, Result<tree::Reached>)| match outcome {
            Ok(reached) => Ok(reached.reply),
            Err(error) if error.is_silence() => Err(Failure::Silent(holder)),
            Err(error) => Err(Failure::Other(error)),
        };
        holders.into_iter().zip(outcomes).map(reply).collect()
    }

    async fn fetch(&self, Range { sources, .. }: &Range) -> Result<Vec<Fetched>, Failure> {
        let windows = self.order.ranges.iter().map(|range| range.sources.len() as u64).sum::<u64>();
        let most = self.env.settings.block / PREFETCH_PARTS / windows.max(1);
        let request = |source: &Source| Request::Fetch(self.order.file.key, source.window, most);
        let missing = sources.iter().filter(|source| source.fetched.is_none());
        let legs = missing.map(|source| Leg { to: source.holder, request: request(source) });
        let mut replies = self.ask_holders(legs.collect()).await?.into_iter();
        let take =
            |it: &Source| match it.fetched.clone().map(Reply::Fetched).or_else(|| replies.next()) {
                Some(Reply::Fetched(fetched)) if fetched.from >= it.window.from => Ok(fetched),
                reply => Err(unexpected(&reply.unwrap_or(Reply::Done)).into()),
            };
        sources.iter().map(take).collect()
    }

    /// The bytes of one block.
    async fn collect(&self, (range, layout, fetched): &Plan) -> Result<Bytes, Failure> {
        let (started, mut legs) = (self.env.runtime.now(), Vec::new());
        let at_hand = |&Slice { source, from, len }: &Slice| {
            let Source { holder, window, .. } = self.order.ranges[*range].sources[source];
            let (start, bytes) = ((from - fetched[source].from) as usize, &fetched[source].bytes);
            if bytes.len() < start + len as usize {
                legs.push(Leg {
                    to: holder,
                    request: Request::Read(self.order.file.key, window.stream, from, len.into()),
                });
                return None;
            }
            Some(Reply::Bytes(bytes.slice(start..start + len as usize)))
        };
        let at_hand: Vec<_> = layout.slices.iter().map(at_hand).collect();
        let mut read = self.ask_holders(legs).await?.into_iter();
        let whole = |(slice, reply): (&Slice, Option<_>)| match reply.or_else(|| read.next()) {
            Some(Reply::Bytes(bytes)) if bytes.len() == slice.len as usize => Ok(bytes),
            reply => Err(unexpected(&reply.unwrap_or(Reply::Done))),
        };
        let slices = layout.slices.iter().zip(at_hand).map(whole).collect::<Result<Vec<_>>>()?;
        self.env.report.count(started, |counters, ns| {
            counters.exchanged_bytes += layout.bytes();
            counters.exchange_ns += ns;
        });
        Ok(layout.assemble(&slices))
    }
}

/// Keeps the second copy of a builder's own unstaged bytes.
pub fn keep(env: &Env, file: File, epoch: Epoch, at: Unstaged, bytes: Bytes) -> Result<()> {
    let reserved = env.stage.reserve(file, epoch, epoch);
    if env.runtime.is_leaving() || !reserved.keep_copy(&at, &bytes) {
        env.stage.discard(reserved.ticket);
        return Err(Error::new(Errno::AGAIN, "the rank can keep no more bytes"));
    }
    Ok(())
}

/// Writes a builder's shares, once: when the owner has a reply, good or bad, no write of them can follow.
/// The exception is `EINPROGRESS`, which a repeated request gets too.
pub async fn write(env: &Env, ticket: Ticket, pin: Pin, len: u64) -> Result<()> {
    let written = write_shares(env, ticket, pin, len).await;
    if env.stage.is_astray(ticket) {
        return Err(Error::new(Errno::INPROGRESS, "the backing has failed to copy the share"));
    }
    written
}

async fn write_shares(env: &Env, ticket: Ticket, pin: Pin, len: u64) -> Result<()> {
    let refusal = |reason| Error::new(Errno::AGAIN, reason);
    let spent = || refusal("the share is no longer this builder's to write");
    let (mut blocks, _turn) = env.stage.take_share(ticket).await.ok_or_else(spent)?;
    blocks.retain(|block| block.offset < len);
    for (group, len) in groups(&blocks, |it| it.len.into(), BLOCKS_PER_WRITE * env.settings.block) {
        let _memory = env.stage.buffers.acquire(len).await;
        let (name, mut extents) = (Name::item(ticket.file.key, Item::Pin(pin)), Vec::new());
        for block in group {
            extents.push((block.offset, env.stage.read_own(ticket, block).await?));
        }
        let places = group.iter().map(|it| Some(it.staged_at).filter(|at| *at != Block::NOWHERE));
        let staged = Some((Name::stage(env.me), places.collect()));
        match env.stage.write(ticket, Op::Append { name, extents, staged }).await? {
            Output::Occupied => return Err(refusal("bytes from outside are in the share's place")),
            Output::Astray => break,
            _ => {}
        }
    }
    Ok(())
}

/// Splits `items` into runs of at most `limit` bytes, or of one item, and gives each with its bytes.
fn groups<T>(mut items: &[T], len: fn(&T) -> u64, limit: u64) -> impl Iterator<Item = (&[T], u64)> {
    std::iter::from_fn(move || {
        let (mut count, mut sum) = (1, len(items.first()?));
        while let Some(more) = items.get(count).map(len).filter(|more| sum + more <= limit) {
            (count, sum) = (count + 1, sum + more);
        }
        Some((items.split_off(..count)?, sum))
    })
}
