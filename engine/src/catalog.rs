//! A rank's local catalog, in sled: the files that it has joined.
//!
//! After a crash the catalog tells the next incarnation which files still count the dead one as a
//! member, including those with no record left in the journal. It is only a short cut: `plait gc` finds
//! the same files in the backing, so a catalog that does not open is started afresh.

use std::path::Path;

use crate::{Context, FileKey, Result};

#[derive(Clone)]
pub struct Catalog(sled::Db);

/// With no flusher thread, which would wake an idle rank twice a second.
pub(crate) fn open_sled(dir: &Path) -> sled::Result<sled::Db> {
    sled::Config::new().path(dir).cache_capacity(1 << 20).flush_every_ms(None).open()
}

impl Catalog {
    pub fn open(dir: &Path) -> Result<Self> {
        let db = open_sled(dir).or_else(|_| {
            std::fs::remove_dir_all(dir)?;
            open_sled(dir)
        });
        db.map(Self)
            .map_err(std::io::Error::from)
            .context(|| format!("cannot open the catalog {dir:?}"))
    }

    pub fn joined_files(&self) -> Vec<FileKey> {
        let keys = self.0.iter().keys().map_while(Result::ok);
        keys.filter_map(|key| Some(FileKey(u64::from_be_bytes(key.as_ref().try_into().ok()?))))
            .collect()
    }

    /// Records, for each file, whether the rank is now a member.
    pub fn update(&self, changes: impl IntoIterator<Item = (FileKey, bool)>) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (key, joined) in changes {
            if joined {
                batch.insert(&key.0.to_be_bytes(), &[]);
            } else {
                batch.remove(&key.0.to_be_bytes());
            }
        }
        let stored = self.0.apply_batch(batch).and_then(|()| self.0.flush());
        stored.map(drop).map_err(std::io::Error::from).context(|| "cannot update the catalog")
    }
}
