//! What a mounted rank does by the clock.

use std::rc::Rc;
use std::time::Duration;

use plaitfs::survey;
use plaitfs_engine::journal::JournalDir;
use tokio::time::sleep;

use super::{Mounted, RECOVERY_WAIT};
use crate::rank::aside;
use crate::{control, process};

const TICK: Duration = Duration::from_secs(1);
const FRESHEN_TICKS: u64 = 5;

pub async fn keep_house(mounted: Rc<Mounted>) {
    let rank = &mounted.rank;
    let (mut work, mut quiet_ticks) = (Default::default(), 0);
    for tick in 1.. {
        sleep(TICK).await;
        let mut outcome = rank.update_catalog().await;
        mounted.fs.drop_idle_history();
        if mounted.fs.has_readers() {
            let fs = mounted.fs.clone();
            let _ = tokio::task::spawn_blocking(move || fs.watch_readers()).await;
        }
        if tick % survey::HEARTBEAT.as_secs() == 0 {
            outcome = outcome
                .and(rank.beat().await)
                .and_then(|()| process::rotate_log(&rank.card.journal_dir));
        }
        if tick % FRESHEN_TICKS == 0 {
            let dir = rank.card.journal_dir.clone();
            outcome = outcome.and(aside(move || JournalDir::freshen(&dir)).await);
        }
        let now = (rank.journal.usage(), rank.engine.status().await.counters);
        quiet_ticks = if std::mem::replace(&mut work, now) == now { quiet_ticks + 1 } else { 0 };
        if quiet_ticks == 2 {
            rank.journal.trim();
            process::release_memory();
        }
        if let Err(error) = outcome {
            tracing::warn!("{error}");
        }
        // The `plait run` that started the mount died before it took its lease.
        if mounted.manner.leased && mounted.leases.get() == 0 && tick > RECOVERY_WAIT.as_secs() {
            control::abandon(&mounted).await;
        }
    }
}
