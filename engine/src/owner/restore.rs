//! Gives a file a new index, when its own was deleted from outside while this rank was its owner.

use super::committer::Committer;
use super::main_file::MainFile;
use super::phases::Tip;
use crate::env::Env;
use crate::format::envelope::Enveloped;
use crate::format::frame::{Pin, State, Work};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item};
use crate::store::Op;
use crate::wire::Ticket;
use crate::{Error, Result};

/// The members keep their streams and marks, so their records go on reaching the main file. If this
/// cannot be done, they find the state gone, and save their records in `lost+found`.
pub async fn restore(env: &Env, committer: &Committer) -> Result<()> {
    let (store, tip) = (env.disk.store(), &committer.tip);
    let (key, old) = (tip.file.key, &tip.frame.state);
    let Some((old_pin, reserved)) = old.pin.zip(committer.reserved.as_ref()) else { return Ok(()) };
    let listing = store.glance(key).await?;
    // A state that a rank removes loses its pin too.
    let headless = listing.head().is_none() && listing.items.contains(&Item::Pin(old_pin));
    if !headless || old.members.is_empty() || !is_as_decided(env, tip, reserved.ticket).await? {
        return Ok(());
    }
    let next = committer.propose().state;
    let pin = Pin { epoch: next.epoch, nonce: env.runtime.random(), ..old_pin };
    let state = State { pin: Some(pin), index_len: 0, indexed: false, ..next };
    let head = Item::Head(Head::first(state.id, state.epoch, env.me));
    let mut links = vec![(Item::Pin(old_pin), Item::Pin(pin))];
    let kept = listing.items.iter().filter(|item| matches!(item, Item::Old { .. }));
    links.extend(kept.map(|item| (*item, *item)));
    let items: Vec<_> = links.iter().map(|(_, item)| *item).chain([head]).collect();
    // Placing a whole directory, unlike adding a head to the old one, can succeed for one rank only.
    let fill = async |dir: &Name| {
        for (from, to) in links {
            store.run(Op::Link { from: Name::item(key, from), to: dir.join(to) }).await?;
        }
        store.run(Op::create(dir.join(head), 0, Entry::Snapshot(state).encode())).await?;
        store.clear(&listing).await.map(|()| None)
    };
    if store.place_state((key, env.disk.temp()), &items, fill).await? {
        let (path, len) = (String::from_utf8_lossy(&old.path), old.len);
        let message = format!("the index of {path:?} was deleted; a new one starts at byte {len}");
        env.report.error(&Error::damaged(message));
    }
    Ok(())
}

/// Whether the main file has a name, and is just as this rank's last epoch should leave it.
async fn is_as_decided(env: &Env, Tip { file, head, frame }: &Tip, ticket: Ticket) -> Result<bool> {
    let (main, state) = (MainFile::new(env, *file), &frame.state);
    let stat = main.stat(state).await?;
    let blocks = match frame.work.appended() {
        _ if stat.links <= 1 || stat.size != state.len => return Ok(false),
        _ if head.is_finished() || frame.work == Work::None => &[],
        Some(blocks) => blocks,
        None => return Ok(false),
    };
    for block in blocks {
        let bytes = main.read(state, block).await?;
        if !block.matches(&bytes) {
            return Ok(false);
        }
        // After a failed sync they may be in a cache only.
        env.stage.write(ticket, Op::write(main.name(state)?, block.offset, bytes)).await?;
    }
    Ok(true)
}
