//! Copies to `lost+found` the bytes that an epoch finds in its way, or has to leave behind.

use bytes::Bytes;

use super::main_file::MainFile;
use super::phases::Tip;
use crate::Result;
use crate::env::Env;
use crate::format::layout::Name;
use crate::stage::taken_over;
use crate::store::Op;

/// A file in `lost+found`, with the offset and checksum of what was last added to it.
pub struct Saved {
    name: Name,
    len: u64,
    last: (u64, u32),
}

/// Adds bytes that were at `offset`, or bound for it, to the file `saved` or else to a new one.
pub async fn save(
    env: &Env,
    (tip, offset): (&Tip, u64),
    (kind, what_happened): (&str, &str),
    bytes: Bytes,
    saved: &mut Option<Saved>,
) -> Result<()> {
    let (last, len) = ((offset, crc32fast::hash(&bytes)), bytes.len() as u64);
    if saved.as_ref().is_some_and(|saved| saved.last == last) {
        return Ok(());
    }
    // After a later epoch, the place may rightly have other bytes, or none.
    if env.disk.store().head(tip.file).await?.found() != Some(tip.head) {
        return Err(taken_over());
    }
    let state = &tip.frame.state;
    let detail = format_args!("{:.16}.{kind}.{}.{:08x}.{:.8}", state.id, last.0, last.1, env.me);
    let (name, at) =
        saved.take().map_or((Name::lost(&state.path, detail), 0), |it| (it.name, it.len));
    env.disk.run(Op::create(name.clone(), at, bytes)).await?;
    env.disk.run(Op::SyncName(name.clone())).await?;
    env.report.set_aside(&state.path, what_happened, &name, len);
    *saved = Some(Saved { name, len: at + len, last });
    Ok(())
}

/// Saves what an epoch that is being undone leaves in the old inode, from `offset` on. Most of it is in
/// journals too, but those may be gone, and without the epoch's bytes nobody can tell them from an outsider's.
pub async fn save_undone(env: &Env, tip: &Tip, mut offset: u64) -> Result<()> {
    let (name, mut saved) = (MainFile::new(env, tip.file).name(&tip.frame.state)?, None);
    loop {
        let _memory = env.stage.buffers.acquire(env.settings.block).await;
        let read = env.disk.store().read(&name, offset, env.settings.block as usize).await?;
        let bytes = read.required(&name)?;
        let len = bytes.len() as u64;
        if bytes.iter().any(|byte| *byte != 0) {
            let kind = ("undone", "was half written by ranks that went silent");
            save(env, (tip, offset), kind, bytes, &mut saved).await?;
        }
        if len < env.settings.block {
            return Ok(());
        }
        offset += len;
    }
}
