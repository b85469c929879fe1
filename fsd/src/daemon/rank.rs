//! A running rank, with or without a mount: its card, its journal and its protocol.

mod heartbeat;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use plaitfs::survey::this_host;
use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, Purge, random_bytes};
use plaitfs_engine::catalog::Catalog;
use plaitfs_engine::format::VERSION;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::journal::{Damage, Geometry, HeapStorage, Journal, JournalDir, Usage};
use plaitfs_engine::protocol::{Command, WIRE_VERSION};
use plaitfs_engine::{Error, FileKey, RankId, Result, Stamp};
use rustix::io::Errno;

use self::heartbeat::Heartbeat;
use crate::driver::Engine;
use crate::network::{Network, RankCard};

/// In the journal directory.
pub const CATALOG: &str = "catalog";
/// Files that are settled at once.
const SETTLING: usize = 32;

pub struct Setup<'a> {
    pub config: &'a Config,
    pub backing: Backing,
    /// None for a rank that takes no appends.
    pub journal_dir: Option<&'a Path>,
    pub mountpoint: Option<PathBuf>,
    pub number: Option<u32>,
    /// If the rank is to use no network: the other ranks, all known to be dead.
    pub alone_among: Option<Vec<RankId>>,
}

/// Something for the log, which a detached daemon opens only once it has mounted.
pub enum News {
    Purged(Purge),
    /// The journal of these dead incarnations is merged.
    Recovered(Vec<RankId>),
    /// What became of another dead rank's journal on this node.
    Orphan(Result<String>),
}

pub struct Rank {
    pub card: RankCard,
    pub backing: Arc<Backing>,
    pub journal: Arc<Journal>,
    pub engine: Engine,
    pub network: Option<Network>,
    /// What recovery found wrong with the journal.
    pub damage: Option<String>,
    /// What the journal held when the rank started.
    pub found: Usage,
    heartbeat: Heartbeat,
    news: RefCell<Vec<News>>,
    store: RefCell<Option<(JournalDir, Catalog)>>,
    /// The dead incarnations that had this journal, and the files that they had joined.
    inherited: RefCell<(Vec<RankId>, Vec<FileKey>)>,
    /// Of the peers that a report has named.
    pub hosts: RefCell<HashMap<RankId, String>>,
    pub started: Instant,
}

/// Runs a job that may block on a thread for that.
pub async fn aside<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(job)
        .await
        .map_err(|error| Error::new(Errno::IO, error.to_string()))?
}

/// Like [`aside`], for a job on this node's own disk. A hung backing may hold all of the usual threads.
pub async fn apart<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(job())))?;
    outcome.await.map_err(|error| Error::new(Errno::IO, error.to_string()))?
}

fn describe_damage(dir: &Path, damage: &[Damage]) -> Option<String> {
    let (count, Damage { segment, offset }) = (damage.len(), damage.first()?);
    Some(format!(
        "the journal {dir:?} is damaged in {count} places, first in segment {segment} at byte \
         {offset}; the sound records are saved"
    ))
}

impl Rank {
    pub async fn start(
        Setup { config, backing, journal_dir, mountpoint, number, alone_among }: Setup<'_>,
    ) -> Result<Rc<Self>> {
        let (me, host, backing) =
            (RankId(u128::from_le_bytes(random_bytes())), this_host(), Arc::new(backing));
        let mut dir = journal_dir.map(|path| JournalDir::lock(path, &backing)).transpose()?;
        let network = alone_among
            .is_none()
            .then(|| Network::open(me, backing.clone(), config))
            .transpose()?;
        let (journal, damage) = match &dir {
            Some(dir) => dir.open(config.journal.max_size, me, host.clone())?,
            None => Journal::open(
                Box::new(HeapStorage),
                Geometry::for_size(0),
                Vec::new(),
                (me, host.clone(), Stamp::now()),
            )?,
        };
        let catalog =
            dir.as_ref().map(|dir| Catalog::open(&dir.path().join(CATALOG))).transpose()?;
        let dead = dir.as_ref().map_or(Vec::new(), |dir| dir.ranks().to_vec());
        if let Some(dir) = &mut dir {
            dir.set_ranks([&dead[..], &[me]].concat())?;
        }
        let card = RankCard {
            wire: WIRE_VERSION,
            version: VERSION,
            rank: me,
            host: host.name,
            boot: host.boot,
            pid: std::process::id(),
            number,
            journal_dir: dir.as_ref().map_or(PathBuf::new(), |dir| dir.path().to_owned()),
            mountpoint,
            foreign: false,
            address: network.as_ref().map(Network::address),
        };
        let heartbeat = Heartbeat::start(
            backing.clone(),
            card.clone(),
            catalog.clone(),
            journal.calendar.clone(),
        )?;
        let found = journal.usage();
        let damage = describe_damage(&card.journal_dir, &damage);

        let journal = Arc::new(journal);
        let engine = Engine::start(me, config, &journal, &backing, network.clone());
        let joined = catalog.as_ref().map_or(Vec::new(), Catalog::joined_files);
        let (store, inherited) =
            (RefCell::new(dir.zip(catalog)), RefCell::new((dead.clone(), joined)));
        let rank = Self {
            card,
            backing,
            journal,
            engine,
            network,
            damage,
            found,
            heartbeat,
            news: RefCell::default(),
            store,
            inherited,
            hosts: RefCell::default(),
            started: Instant::now(),
        };
        if let Err(error) = rank
            .engine
            .command(Command::Start { dead: [dead, alone_among.unwrap_or_default()].concat() })
            .await
        {
            rank.heartbeat.end().await?;
            return Err(error);
        }
        Ok(Rc::new(rank))
    }

    /// Merges the records of this journal's dead incarnations, and then tells the backing that they are over.
    pub async fn recover(&self) -> Result<()> {
        let (dead, files) = self.inherited.borrow().clone();
        self.engine.command(Command::SyncRecovered).await?;
        if dead.is_empty() {
            return Ok(());
        }
        let backing = self.backing.clone();
        let remove_card = move |rank| backing.remove_entry(&Name::card(rank)).map(drop);
        aside(move || dead.into_iter().try_for_each(remove_card)).await?;
        self.settle(&files).await?;
        let (dead, _) = self.inherited.take();
        if !dead.is_empty() {
            self.tell(News::Recovered(dead));
        }
        match &mut *self.store.borrow_mut() {
            Some((dir, _)) => dir.set_ranks(vec![self.card.rank]),
            None => Ok(()),
        }
    }

    pub fn tell(&self, news: News) {
        self.news.borrow_mut().push(news);
    }

    pub fn log_news(&self) {
        let (dir, Usage { backlog_bytes, streams, .. }) = (&self.card.journal_dir, self.found);
        for news in self.news.take() {
            match news {
                News::Orphan(Ok(done)) => tracing::info!("{done}"),
                News::Orphan(Err(error)) => {
                    tracing::warn!("a dead rank's journal is not merged: {error}")
                }
                News::Purged(purge) => tracing::warn!("{purge}"),
                News::Recovered(dead) => tracing::info!(
                    "recovered the journal {dir:?} of the dead ranks {dead:?}: {backlog_bytes} \
                     bytes for {streams} files"
                ),
            }
        }
    }

    /// Tries every file, and gives the first error.
    pub async fn settle(&self, files: &[FileKey]) -> Result<()> {
        let settling =
            futures::stream::iter(files).map(|key| self.engine.command(Command::Settle(*key)));
        settling
            .buffer_unordered(SETTLING)
            .fold(Ok(()), async |first, outcome| first.and(outcome.map(drop)))
            .await
    }

    /// `known` is what the last call found.
    pub async fn update_catalog(&self, known: &mut BTreeSet<FileKey>) -> Result<()> {
        let before = std::mem::replace(known, self.journal.files());
        let changed = known.symmetric_difference(&before);
        let changes: Vec<_> = changed.map(|key| (*key, known.contains(key))).collect();
        let catalog = self.store.borrow().as_ref().map(|(_, catalog)| catalog.clone());
        match catalog.filter(|_| !changes.is_empty()) {
            Some(catalog) => apart(move || catalog.update(changes)).await,
            None => Ok(()),
        }
    }

    /// The last heartbeat's error, or how long the present one has hung.
    pub fn heartbeat_trouble(&self) -> Option<String> {
        self.heartbeat.trouble()
    }

    pub async fn forget_departed(&self) {
        let known: HashSet<RankId> =
            self.engine.status().await.peers.iter().map(|peer| peer.rank).collect();
        self.hosts.borrow_mut().retain(|rank, _| known.contains(rank));
        self.network.iter().for_each(|network| network.retain(|rank| known.contains(&rank)));
    }

    /// Merges everything, and leaves nothing of the rank in the backing or the journal.
    pub async fn stop(&self) -> Result<()> {
        let recovered = self.recover().await;
        self.log_news();
        recovered.and(self.engine.command(Command::Stop).await)?;
        self.heartbeat.end().await?;
        self.store.take().map_or(Ok(()), |(dir, catalog)| {
            drop(catalog);
            dir.clear()
        })
    }
}
