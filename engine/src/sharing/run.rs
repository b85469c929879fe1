//! The bytes of a *run*: one task's parts for one round or for several in a row. They are either all in the
//! stage log, or all *carried*: kept in memory until the owner asks for them.

use std::rc::Rc;

use bytes::Bytes;
use rustix::io::Errno;

use crate::env::Env;
use crate::epoch::{Rows, Share};
use crate::format::Writer;
use crate::format::envelope::Enveloped;
use crate::format::frame::Block;
use crate::format::index::{Author, BatchBuilder, Entry, Origin};
use crate::runtime::Shared;
use crate::settings::MAX_BLOCK;
use crate::stage::{Extent, Zone};
use crate::wire::Reply;
use crate::wire::rounds::{Carried, Content, Placing};
use crate::{Error, File, Result};

/// Blocks in a run: 1 TiB of full ones. One reply must list them all.
const MAX_BLOCKS: usize = 1 << 18;
/// Parts in a run.
const MAX_ROUNDS: usize = 2048;
/// Parts in an epoch, unless one round has more.
const MAX_LANDED: usize = 1 << 16;
/// Bytes that a run may carry. All the runs of a group carry one block at most.
const MAX_CARRIED: u64 = 256 << 10;

#[derive(Clone, Default)]
pub struct Run {
    /// Of each part. Empty for a single part whose end is yet to come.
    lens: Vec<u64>,
    /// With offsets from the start of the run. None reaches from one part into the next.
    blocks: Vec<(Block, Rc<Extent>)>,
    staged: u64,
    carried: Option<Bytes>,
    writer: Writer,
}

fn mismatch() -> Error {
    Error::new(Errno::INVAL, "the parts' bytes do not agree with their lengths")
}

/// Adds bytes to the stage log.
pub async fn stage(env: &Env, run: &Shared<Run>, bytes: Bytes) -> Result<()> {
    assert!(bytes.len() as u64 <= MAX_BLOCK, "a part is staged block by block");
    let (mut at, pieces) = run.with(|run| run.split(bytes).map(|pieces| (run.staged, pieces)))?;
    let mut fillings = Vec::new();
    for piece in pieces {
        let len = piece.len() as u64;
        fillings.push(env.stage.allocate(Zone::Data, at, piece).await?);
        at += len;
    }
    env.stage.fill(&fillings).await?;
    run.with(|run| {
        run.staged = at;
        run.blocks.extend(fillings.into_iter().map(|filling| (filling.block, filling.extent)));
    });
    Ok(())
}

/// Adds the last bytes, and gives what is to be offered to a group of so many tasks.
pub async fn finish(
    env: &Env,
    run: &Shared<Run>,
    (rest, writer): (Bytes, Writer),
    (file, tasks): (File, u32),
) -> Result<Content> {
    let len = run.with(|run| run.staged) + rest.len() as u64;
    let room = (env.settings.block / u64::from(tasks.max(1))).min(MAX_CARRIED);
    if len == rest.len() as u64 && len <= room {
        run.with(|run| run.carried = Some(rest));
    } else {
        stage(env, run, rest).await?;
    }
    run.with(|run| {
        run.writer = writer;
        if run.lens.is_empty() {
            run.lens.push(len);
        }
        if run.lens.iter().sum::<u64>() != len {
            return Err(mismatch());
        }
        run.lens.truncate((MAX_LANDED / tasks.max(1) as usize).max(1));
        let blocks = run.carried.is_none().then_some(run.blocks.len() as u32);
        Ok(Content::Write { file, lens: run.lens.clone(), blocks })
    })
}

impl Run {
    /// Says how long the parts are, before any of their bytes.
    pub fn divide(&mut self, lens: Vec<u32>) -> Result<()> {
        if self.staged > 0 || !(1..=MAX_ROUNDS).contains(&lens.len()) {
            let message =
                format!("a run has from 1 to {MAX_ROUNDS} parts, whose lengths come first");
            return Err(Error::new(Errno::INVAL, message));
        }
        self.lens = lens.into_iter().map(u64::from).collect();
        Ok(())
    }

    /// Cuts the next bytes where parts end.
    fn split(&self, mut bytes: Bytes) -> Result<Vec<Bytes>> {
        let (mut pieces, mut at, mut end) = (Vec::new(), self.staged, 0);
        for len in if self.lens.is_empty() { &[u64::MAX] } else { &self.lens[..] } {
            end += len;
            let piece = bytes.split_to(end.saturating_sub(at).min(bytes.len() as u64) as usize);
            at += piece.len() as u64;
            pieces.extend((!piece.is_empty()).then_some(piece));
        }
        if self.blocks.len() + pieces.len() > MAX_BLOCKS {
            return Err(Error::new(Errno::FBIG, "a part may have at most 1 TiB"));
        }
        bytes.is_empty().then_some(pieces).ok_or_else(mismatch)
    }

    /// The first `rounds` parts, for the owner to build with.
    pub fn hand_over(&self, env: &Env, rounds: u32) -> Result<Carried> {
        let len: u64 = self.lens.get(..rounds as usize).ok_or_else(mismatch)?.iter().sum();
        let bytes = self.carried.as_ref().ok_or_else(mismatch)?.slice(..len as usize);
        Ok(Carried { origin: origin(env), writer: self.writer, bytes })
    }

    /// Makes this rank a builder of the epoch, with a share for each part that has an offset.
    pub fn build(&self, env: &Env, placing: Placing, offsets: &[u64]) -> Result<Reply> {
        if self.carried.is_some() || offsets.len() > self.lens.len() {
            return Err(mismatch());
        }
        let Placing { file, epoch, wall_time, .. } = placing;
        let reserved = env.stage.reserve(file, epoch, epoch);
        let (mut blocks, mut start) = (self.blocks.iter().peekable(), 0);
        let share = |(&offset, &len): (&u64, &u64)| {
            let (mut share, mut crc) = (Share::default(), crc32fast::Hasher::new());
            while let Some((block, extent)) = blocks.next_if(|(it, _)| it.offset < start + len) {
                reserved.keep(extent);
                crc.combine(&crc32fast::Hasher::new_with_initial_len(block.crc, block.len.into()));
                share.blocks.push(Block { offset: offset + (block.offset - start), ..*block });
            }
            start += len;
            if len > 0 {
                let mut batch = BatchBuilder::new(epoch, offset);
                batch.push(0, wall_time, len, crc.finalize());
                let author = Author { origin: 0, writer: self.writer, late: false };
                let batch = batch.finish(vec![origin(env)], vec![author]);
                share.rows = Some(Rows::Inline(Entry::Batch(batch).encode().into()));
            }
            share
        };
        let shares: Vec<Share> = offsets.iter().zip(&self.lens).map(share).collect();
        let blocks = shares.iter().flat_map(|share| &share.blocks).copied().collect();
        reserved.set_share(blocks, Vec::new());
        Ok(Reply::Built { ticket: Some(reserved.ticket), shares })
    }
}

fn origin(env: &Env) -> Origin {
    Origin { rank: env.me, host: env.journal.host().name }
}
