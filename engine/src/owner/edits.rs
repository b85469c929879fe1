//! Truncations and positional writes, as epochs of their own. `editor.rs` has the asker's side.

use bytes::Bytes;

use super::committer::Committer;
use super::main_file::MainFile;
use super::phases::{Halt, Staged, Tip};
use super::preparer::Preparer;
use crate::env::Env;
use crate::epoch::{Limits, Proposed, Rows};
use crate::format::frame::{EditId, Moment, Work};
use crate::format::index::Entry;
use crate::runtime::Shared;
use crate::stage::Zone;
use crate::wire::{Answer, Binding, Edit, Reply, Request, Terms};
use crate::{RankId, Result};

/// Half of a stage log's reserve.
const MAX_CARRIED: u64 = 128 << 10;

/// The last inode whose name had to be looked for, and that name. If looking takes long, other ranks go
/// on with the file, and the next attempt need not look again.
pub type Found = Shared<Option<(u64, Vec<u8>)>>;

/// Gives the epoch, or else the answer to the request. The epoch may only move the file, and leave the edit to the next.
pub async fn stage(
    (env, found): (&Env, &Found),
    (preparer, committer): (&Preparer, &mut Committer),
    mut proposed: Proposed,
    (asker, id): (RankId, EditId),
) -> Result<Result<Staged, Result<Answer>>, Halt> {
    let (file, state) = (committer.tip.file, &proposed.state);
    let listed = state.unconfirmed.iter().any(|writer| writer.rank == asker);
    let (epoch, inode, edits) = (state.epoch, state.inode, state.edits.clone());
    let binding = Binding { file, epoch, id, inode, listed, edits };
    let bind = async || match env.peers.call(asker, Request::Bind(binding.clone())).await {
        Ok(Reply::Bound(edit)) => edit.ok_or(Answer::Gone),
        _ => Err(Answer::NotOwner),
    };
    carry_index(env, &committer.tip, &mut proposed).await?;
    // Before the cut, so that a request that is no longer wanted seals no held line.
    let edit = match bind().await {
        Ok(edit) => edit,
        Err(answer) => return Ok(Err(Ok(answer))),
    };
    let drops_pending = matches!(edit, Edit::Truncate(len) if len <= proposed.state.len);
    let limits = (!drops_pending).then_some(Limits { bytes: 0, records: 0 });
    let (stretch, span) = (edit.reach() > proposed.state.len, edit.span(proposed.state.len));
    let terms =
        Terms { limits, seal_held: drops_pending, edit: Some(span), stretch, ..Terms::default() };
    let inputs = preparer.cut(&mut proposed, committer.requests.begin_cut(file), terms).await;
    if inputs.iter().any(|input| input.summary.placed) {
        // The asker starts again, with a merge.
        return Ok(Err(Ok(Answer::Gone)));
    }
    if stretch && inputs.len() < proposed.state.members.len() {
        let path = String::from_utf8_lossy(&proposed.state.path);
        tracing::warn!(
            "{path:?} is lengthened without a silent rank, whose records will come after that"
        );
    }
    let (at, removed) = (proposed.progress.complete_to, proposed.progress.removed);
    let held = proposed.state.members.iter().filter(|member| member.holder == asker).count();
    if !drops_pending {
        // Records that the cut neither merges nor drops are still due to those who wait.
        proposed.progress = Default::default();
    } else if asker != env.me && inputs.iter().filter(|input| input.holder == asker).count() < held
    {
        // Its own records would go to `lost+found`, like those of any rank that misses a truncation.
        return Ok(Err(Ok(Answer::NotOwner)));
    } else if let Err(answer) = bind().await {
        // A truncation whose call has failed must drop nothing that was appended since.
        return Ok(Err(Ok(answer)));
    }

    let (state, main) = (&mut proposed.state, MainFile::new(env, file));
    let must_move = !state.unconfirmed.is_empty() && !matches!(edit, Edit::Overwritten { .. });
    if must_move && !removed {
        let hint = found.get().filter(|(inode, _)| *inode == state.inode).map(|(_, path)| path);
        if let Err(error) = main.update_path(state, hint).await {
            return Ok(Err(Err(error)));
        }
        found.with(|found| *found = Some((state.inode, state.path.clone())));
    }
    if must_move && let Edit::Overwrite { .. } = edit {
        proposed.work = committer.prepare_move(state).await?;
        return Ok(Ok(proposed.into()));
    }
    match edit {
        Edit::Extend(len) if len <= state.len => {}
        Edit::Truncate(len) | Edit::Extend(len) => {
            state.len = len;
            proposed.work =
                if must_move { committer.prepare_move(state).await? } else { Work::Truncate };
            if drops_pending {
                proposed.truncate(len);
                // On the member's own clock, where that is known.
                proposed.void_absent(&inputs, |holder| match env.peers.clock(holder) {
                    Some(clock) => Moment { clock: holder, stamp: clock.to_theirs(at).1 },
                    None => Moment { clock: env.me, stamp: at },
                });
            }
        }
        Edit::Overwrite { offset, bytes } => {
            let (len, reserved) = (bytes.len() as u64, env.stage.reserve(file, epoch, epoch));
            let filling = reserved.allocate(Zone::Data, offset, bytes).await?;
            (state.len, proposed.work) =
                (state.len.max(offset + len), Work::Overwrite(filling.block));
            env.stage.fill(&[filling]).await.inspect_err(|_| env.stage.discard(reserved.ticket))?;
            proposed.index(&Entry::Overwrite { offset, len });
        }
        Edit::Overwritten { offset, len } => proposed.index(&Entry::Overwrite { offset, len }),
    }
    proposed.state.remember(id);
    Ok(Ok(Staged { editor: Some((asker, id)), ..proposed.into() }))
}

/// Takes over the index entries of an unfinished append that a truncation overtakes. They keep their
/// place, since the append's writer may yet write them. Too many for the reserve leave a gap.
async fn carry_index(env: &Env, tip: &Tip, proposed: &mut Proposed) -> Result<()> {
    let Tip { head, frame, .. } = tip;
    let len: u64 = frame.entries().map(|block| u64::from(block.len)).sum();
    if len == 0 || len > MAX_CARRIED || head.is_finished() {
        return Ok(());
    }
    let mut carried = Vec::new();
    for block in frame.entries() {
        match env.stage.read(&block).await {
            // Its extent is used again only once the entry is written.
            Err(error) if error.is_damage() => return Ok(()),
            bytes => carried.extend_from_slice(&bytes?),
        }
    }
    proposed.state.index_len -= len;
    proposed.add_rows(Rows::Inline(Bytes::from(carried)));
    Ok(())
}
