//! Records that this rank acknowledged, and then had to set aside in `lost+found`: whom to tell.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::{Error, FileKey, Result};

#[derive(Default)]
pub struct Losses {
    /// All that was set aside. It only rises, and so dates each loss.
    bytes: AtomicU64,
    /// The latest of each file, which has one file at least in `lost+found`.
    files: Mutex<BTreeMap<FileKey, Loss>>,
}

struct Loss {
    at: u64,
    message: String,
    reported: bool,
}

/// What one open file, or one command, has to answer for.
#[derive(Default)]
pub struct Watch {
    since: AtomicU64,
    told: AtomicU64,
}

impl Watch {
    /// Call it after an append. Until then a sync that has failed goes on failing, so that trying again
    /// cannot pass the lost records off as synced.
    #[inline]
    pub fn appended(&self) {
        self.since.store(self.told.load(Relaxed), Relaxed);
    }
}

impl Losses {
    pub(crate) fn note(&self, key: FileKey, bytes: u64, message: String) {
        let mut files = self.files.lock();
        let at = self.bytes.fetch_add(bytes, Relaxed) + bytes;
        files.insert(key, Loss { at, message, reported: false });
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn watch(&self) -> Watch {
        let now = self.bytes();
        Watch { since: now.into(), told: now.into() }
    }

    /// Fails if records of a file, or of any, were set aside since `watch` began, or without anyone
    /// having been told.
    pub fn check(&self, key: Option<FileKey>, watch: &Watch) -> Result<()> {
        let (mut files, since) = (self.files.lock(), watch.since.load(Relaxed));
        let chosen = files.range_mut(key.unwrap_or(FileKey(0))..=key.unwrap_or(FileKey(u64::MAX)));
        let mut due = Vec::new();
        for (_, loss) in chosen {
            if !std::mem::replace(&mut loss.reported, true) || loss.at > since {
                // One from before the watch must stay due as well.
                watch.since.fetch_min(loss.at - 1, Relaxed);
                watch.told.fetch_max(loss.at, Relaxed);
                due.push(&loss.message);
            }
        }
        match due[..] {
            [] => Ok(()),
            [only] => Err(Error::new(Errno::IO, only)),
            [first, ..] => Err(Error::new(
                Errno::IO,
                format!("{first}, and so are records of {} more files", due.len() - 1),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: Option<FileKey> = Some(FileKey(1));

    #[test]
    fn each_open_file_fails_until_it_has_been_told_and_has_appended_again() {
        let losses = Losses::default();
        let [first, second] = [losses.watch(), losses.watch()];
        losses.note(FileKey(1), 4, "lost".into());
        assert!(losses.check(FILE, &first).is_err() && losses.check(FILE, &first).is_err());
        first.appended();
        second.appended();
        assert_eq!(losses.check(FILE, &first), Ok(()));
        assert!(losses.check(FILE, &second).is_err());
    }

    #[test]
    fn a_later_open_is_told_only_if_nobody_else_was() {
        let losses = Losses::default();
        losses.note(FileKey(1), 4, "lost".into());
        let [first, second] = [losses.watch(), losses.watch()];
        assert_eq!(losses.check(Some(FileKey(2)), &first), Ok(()));
        assert!(losses.check(FILE, &first).is_err() && losses.check(FILE, &first).is_err());
        assert_eq!(losses.check(FILE, &second), Ok(()));
    }
}
