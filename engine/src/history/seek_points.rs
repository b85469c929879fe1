//! Keeps the surveys of large indexes in a sled catalog, so that a query reads only what is new.
//!
//! The catalog is only a short cut. One that is locked or unwritable is done without, and a damaged one
//! is started afresh.

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::survey::Survey;
use super::view::Index;
use crate::Result;
use crate::catalog::open_sled;

/// Surveying less of an index than this is as quick as using the catalog.
const WORTH_KEEPING: u64 = 2 << 20;

/// A catalog with more files is emptied.
const MAX_FILES: usize = 256;

pub fn survey(index: &Index, dir: &Path) -> Result<Survey> {
    let Some(catalog) = (index.len >= WORTH_KEEPING).then(|| open(dir)).flatten() else {
        return Survey::default().extended(&index.file, index.len);
    };
    let key = index.head.id.0.to_be_bytes();
    let stored = catalog.get(key).ok().flatten();
    let kept = match stored.and_then(|bytes| postcard::from_bytes::<Survey>(&bytes).ok()) {
        Some(kept) if kept.fits(&index.file, index.len)? => kept,
        _ => Survey::default(),
    };
    let kept_end = kept.end;
    let survey = kept.extended(&index.file, index.len)?;
    // A gap may yet be filled by a rank that was suspended.
    if survey.end >= kept_end + WORTH_KEEPING && survey.first_damage.is_none() {
        let _ = store(&catalog, &key, &survey);
    }
    Ok(survey)
}

fn open(dir: &Path) -> Option<sled::Db> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).ok()?;
    match open_sled(dir) {
        Err(sled::Error::Corruption { .. } | sled::Error::Unsupported(_)) => {
            std::fs::remove_dir_all(dir).ok()?;
            open_sled(dir).ok()
        }
        opened => opened.ok(),
    }
}

fn store(catalog: &sled::Db, key: &[u8], survey: &Survey) -> sled::Result<()> {
    if catalog.len() >= MAX_FILES {
        catalog.clear()?;
    }
    catalog.insert(key, postcard::to_stdvec(survey).expect("a Vec grows"))?;
    catalog.flush().map(drop)
}
