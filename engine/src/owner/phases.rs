//! The phases of an epoch, as types. Only `Staged` can be withdrawn, and only `Durable` can write.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures::future::{join, join_all};
use rustix::io::Errno;

use super::main_file::MainFile;
use super::saving::{Saved, save};
use crate::backing::is_foreign;
use crate::env::Env;
use crate::epoch::{Proposed, Writers};
use crate::format::frame::{Block, EditId, Frame, Unstaged, Work};
use crate::format::layout::Name;
use crate::format::listing::{Head, Item};
use crate::store::{Op, Output};
use crate::wire::{Leg, Reply, Request, Ticket};
use crate::{Error, File, RankId, Result};

/// Why an epoch ended early.
#[derive(Debug)]
pub enum Halt {
    /// The head is no longer the one that this rank knew.
    Deposed,
    /// Nothing was decided, and another attempt may fare better.
    Retry(Error),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The last epoch that is known to have been decided.
pub struct Tip {
    pub file: File,
    pub head: Head,
    pub frame: Frame,
}

impl Tip {
    /// A leg for each rank that should hear how the epoch ended.
    pub fn audience(&self, me: RankId, request: impl Fn(RankId) -> Request) -> Vec<Leg> {
        let members = self.frame.state.members.iter().map(|member| member.holder);
        let mut ranks = BTreeSet::from([self.frame.parent, me]);
        ranks.extend(members.chain(self.frame.writers.iter().copied()));
        ranks.into_iter().map(|to| Leg { to, request: request(to) }).collect()
    }

    pub async fn sync(&self, env: &Env) -> Result<()> {
        env.disk.run(Op::SyncName(Name::item(self.file.key, Item::Head(self.head)))).await
    }
}

/// All but the frame and the owner's own rows is in stage logs.
pub struct Staged {
    pub proposed: Proposed,
    pub builders: Vec<(RankId, Ticket)>,
    /// The rank whose edit is bound to this epoch.
    pub editor: Option<(RankId, EditId)>,
}

impl From<Proposed> for Staged {
    fn from(proposed: Proposed) -> Self {
        Self { proposed, builders: Vec::new(), editor: None }
    }
}

impl Staged {
    /// Tells the builders that their shares will never be decided.
    pub fn withdraw(self, env: &Env) {
        for (rank, ticket) in self.builders {
            env.peers.tell(rank, Request::Discard(ticket));
        }
    }
}

/// The head names the epoch, but a crash could still undo that. So no byte of it may reach the main file.
#[derive(Default)]
pub struct Decided {
    /// What each of the frame's other writers is to be told.
    pub calls: Vec<(RankId, Request)>,
    /// The frame's writers that may still be writing, or yet start to.
    pub unconfirmed: Vec<RankId>,
}

impl Decided {
    pub async fn sync(&mut self, env: &Env, tip: &Tip) -> Result<Durable> {
        tip.sync(env).await?;
        env.stage.superseded(tip.file, tip.head.epoch);
        Ok(Durable(std::mem::take(self)))
    }
}

pub struct Durable(Decided);

/// How an owner's own attempt at an epoch's work has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Written {
    Whole,
    /// Its records went to `lost+found`, since the file was truncated from outside.
    Aside,
    /// Unstaged bytes are neither in the file nor with any rank that answers.
    Lacking,
}

impl Durable {
    pub fn unconfirmed(&self) -> &[RankId] {
        &self.0.unconfirmed
    }

    /// With `entitled`, this rank decided the epoch and has not been fenced from it.
    pub fn writers(&self, entitled: bool) -> Writers {
        match (&self.0.calls[..], self.unconfirmed()) {
            ([_, ..], _) => Writers::Untold,
            ([], []) if entitled => Writers::Alone,
            _ => Writers::Others,
        }
    }

    /// Says whether each of the other writers has done its part. Any reply but `EINPROGRESS` confirms that
    /// it has stopped.
    pub async fn tell(&mut self, env: &Env) -> bool {
        let call = async |(rank, request)| (rank, env.peers.call(rank, request).await);
        let replies = join_all(std::mem::take(&mut self.0.calls).into_iter().map(call)).await;
        let may_go_on = |error: &Error| error.is_silence() || error.errno() == Errno::INPROGRESS;
        let unsure = replies.iter().filter(|(_, reply)| reply.as_ref().is_err_and(may_go_on));
        self.0.unconfirmed = unsure.map(|(rank, _)| *rank).collect();
        replies.iter().all(|(_, reply)| reply.is_ok())
    }

    /// Has the builders write an append, and says whether that finished it.
    pub async fn delegate(&mut self, env: &Env, tip: &Tip) -> Result<bool> {
        let (written, indexed) = join(self.tell(env), write_index(env, tip, true)).await;
        if written { indexed.map(|()| true) } else { Ok(false) }
    }

    /// Does all of the work, by the leave of `ticket`.
    pub async fn write(
        &self,
        env: &Env,
        tip: &Tip,
        ticket: Ticket,
        outside: &mut Option<Saved>,
    ) -> Result<Written> {
        let (main, state) = (MainFile::new(env, tip.file), &tip.frame.state);
        let mut written = Written::Whole;
        match &tip.frame.work {
            Work::None => {}
            Work::Append(blocks)
            | Work::AppendRanges { blocks, .. }
            | Work::AppendOnce { blocks, .. } => {
                written = write_blocks(env, (ticket, tip), blocks, Some(outside)).await?
            }
            Work::Overwrite(block) => _ = write_blocks(env, (ticket, tip), &[*block], None).await?,
            Work::Truncate => {
                let op = Op::SetLen { name: main.name(state)?, len: state.len };
                env.stage.write(ticket, op).await?;
            }
            Work::Move { old } => main.finish_move(state, *old).await?,
        }
        write_index(env, tip, false).await.map(|()| written)
    }
}

/// For an append, bytes that someone else has put in a block's place are first added to `outside`. If the
/// file no longer reaches the first block, they all go to `lost+found` instead.
async fn write_blocks(
    env: &Env,
    (ticket, tip): (Ticket, &Tip),
    blocks: &[Block],
    mut outside: Option<&mut Option<Saved>>,
) -> Result<Written> {
    let (main, state) = (MainFile::new(env, ticket.file), &tip.frame.state);
    let (name, size) = (main.name(state)?, main.stat(state).await?.size);
    let cut_short = outside.is_some() && blocks.first().is_some_and(|block| size < block.offset);
    let mut unwritten = None;
    for block in blocks {
        let _memory = env.stage.buffers.acquire(2 * u64::from(block.len)).await;
        let mut found = main.read(state, block).await?;
        // Matching bytes are written all the same: after a failed sync they may be in a cache only.
        let bytes = match tip.frame.work.unstaged(block) {
            _ if block.matches(&found) => found.clone(),
            None => env.stage.read(block).await?,
            Some(at) => match ask_for(env, tip.file, block, at).await {
                Some(bytes) => bytes,
                None => return Ok(Written::Lacking),
            },
        };
        if cut_short {
            let kind = ("unwritten", "was truncated from outside");
            save(env, (tip, block.offset), kind, bytes, &mut unwritten).await?;
            continue;
        }
        if let Some(outside) = &mut outside {
            // While the file ends before the block does, more may come from outside.
            if found.len() < bytes.len() {
                let extents = vec![(block.offset, bytes.clone())];
                let append = Op::Append { name: name.clone(), extents, staged: None };
                if let Output::Done = env.stage.write(ticket, append).await? {
                    continue;
                }
                found = main.read(state, block).await?;
            }
            if is_foreign(&found, &bytes) {
                let kind = ("outside", "was written to from outside");
                save(env, (tip, block.offset), kind, without_room(found, &bytes), outside).await?;
            }
        }
        env.stage.write(ticket, Op::write(name.clone(), block.offset, bytes)).await?;
    }
    Ok(if cut_short { Written::Aside } else { Written::Whole })
}

/// The bytes of an unstaged block, from whichever rank still has them.
async fn ask_for(env: &Env, file: File, block: &Block, at: Unstaged) -> Option<Bytes> {
    let mut ranks = vec![env.me, at.holder, at.keeper, block.stager];
    ranks.dedup();
    let request = Request::Read(file.key, at.stream, at.position, block.len.into());
    for rank in ranks {
        match env.peers.call(rank, request.clone()).await {
            Ok(Reply::Bytes(bytes)) if block.matches(&bytes) => return Some(bytes),
            _ => {}
        }
    }
    None
}

/// What was found in a block's place, less the room that was made for it: zeros, and perhaps its last byte.
fn without_room(found: Bytes, ours: &[u8]) -> Bytes {
    let marked = found.len() == ours.len() && found.ends_with(&[0, ours[ours.len() - 1]]);
    let rest = &found[..found.len() - usize::from(marked)];
    found.slice(..rest.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1))
}

/// Entries are written in turn, so that a reader of the index sees no gap. With `by_builders`, the rank
/// that staged each is asked first.
async fn write_index(env: &Env, tip: &Tip, by_builders: bool) -> Result<()> {
    for entry in tip.frame.entries() {
        let (stager, request) = (entry.stager, Request::WriteEntry(tip.file, tip.head, entry));
        if by_builders && stager != env.me && env.peers.call(stager, request).await.is_ok() {
            continue;
        }
        match env.stage.index(tip.file, tip.head, entry).await {
            // Its extent is used again only once the entry is written. At worst the index has a gap.
            Err(error) if error.is_damage() => {}
            written => written?,
        }
    }
    Ok(())
}
