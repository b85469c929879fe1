//! What a mounted rank does by the clock.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use plaitfs_engine::journal::JournalDir;
use tokio::time::sleep;

use super::{Mounted, RECOVERY_WAIT};
use crate::fs::Fs;
use crate::network::Network;
use crate::rank::{apart, aside};
use crate::{control, process};

const TICK: Duration = Duration::from_secs(1);
const FRESHEN_TICKS: u64 = 5;

pub async fn keep_house(mounted: Rc<Mounted>) {
    mounted.rank.log_news();
    tokio::join!(tend_node(&mounted), tend_readers(&mounted.fs));
}

/// Waits for the backing, one call at a time.
async fn tend_readers(fs: &Arc<Fs>) {
    loop {
        sleep(TICK).await;
        let fs = fs.clone();
        let tend = move || {
            fs.sharing.drop_idle_history();
            fs.names.leases.lower_unused();
            fs.files.watch_readers();
            Ok(())
        };
        let _ = aside(tend).await;
    }
}

/// Never waits for the backing.
async fn tend_node(mounted: &Mounted) {
    let rank = &mounted.rank;
    let (mut work, mut quiet_ticks, mut troubled) = (Default::default(), 0, false);
    let mut joined = Default::default();
    for tick in 1.. {
        sleep(TICK).await;
        rank.log_news();
        let trouble = rank.heartbeat_trouble();
        match (std::mem::replace(&mut troubled, trouble.is_some()), trouble) {
            (false, Some(trouble)) => tracing::warn!("{trouble}"),
            (true, None) => tracing::info!("the heartbeat works again"),
            _ => {}
        }
        let mut outcome = rank.update_catalog(&mut joined).await;
        if tick % FRESHEN_TICKS == 0 {
            rank.forget_departed().await;
            rank.network.iter().for_each(Network::look_for_silence);
            let dir = rank.card.journal_dir.clone();
            let tidy = move || process::rotate_log(&dir).and(JournalDir::freshen(&dir));
            outcome = outcome.and(apart(tidy).await);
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
            control::abandon(mounted).await;
        }
    }
}
