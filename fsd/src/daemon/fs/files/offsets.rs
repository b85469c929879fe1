//! Writes whose offsets cannot be taken at their word: those that were moved to the end of the file, and
//! those that should have been.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use plaitfs_config::shared_rule;
use plaitfs_engine::backing::read_into;
use plaitfs_engine::journal::is_text;
use plaitfs_engine::protocol::{Ask, Command, Purpose};
use plaitfs_engine::{Error, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Files, Handle};
use crate::fs::Caller;
use crate::fs::appends::{Claim, Way, told};
use crate::fs::names::{View, reopen};

const MAX_WARNINGS: usize = 16;
/// How much of what a write replaces is looked at.
const SAMPLE: usize = 64;

/// The latest of what users must be told of their programs' writes, each with a number that only rises.
#[derive(Default)]
pub struct Warnings(Mutex<VecDeque<(u64, String)>>);

impl Warnings {
    pub fn add(&self, message: String) {
        let mut all = self.0.lock();
        let (number, count) = (all.back().map_or(0, |(last, _)| last + 1), all.len());
        all.retain(|(_, other)| *other != message);
        if all.len() == count {
            tracing::warn!("{message}");
        }
        all.push_back((number, message));
        if all.len() > MAX_WARNINGS {
            all.pop_front();
        }
    }

    /// The number that the next will have.
    pub fn next(&self) -> u64 {
        self.0.lock().back().map_or(0, |(last, _)| last + 1)
    }

    pub fn since(&self, first: u64) -> Vec<String> {
        let all = self.0.lock();
        all.iter().filter(|(number, _)| *number >= first).map(|(_, it)| it.clone()).collect()
    }
}

impl Files {
    /// The handle's own descriptor may not be for reading.
    fn read_back(&self, file: &File, offset: u64, len: usize) -> Result<Vec<u8>> {
        let (backing, mut bytes) = (self.names.backing(), vec![0; len]);
        let file = File::from(reopen(file, OFlags::RDONLY | backing.uncached())?);
        backing.refresh(&file)?;
        let count = read_into(&file, &mut bytes, offset)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    /// What is where an append was meant to go, once it is merged.
    fn found_for(&self, caller: &Caller, handle: &Handle, claim: Claim) -> Result<Vec<u8>> {
        let (file, _, merged) = self.up_to(caller, handle, u64::MAX)?;
        merged.and_then(|()| self.read_back(&file, claim.offset, claim.len))
    }

    fn is_in_place(&self, caller: &Caller, handle: &Handle, claim: Option<Claim>) -> Result<bool> {
        claim.map_or(Ok(true), |it| {
            Ok(crc32fast::hash(&self.found_for(caller, handle, it)?) == it.crc)
        })
    }

    /// Whether a file starts as text, or is empty.
    pub(super) fn may_be_a_log(&self, file: &File, view: &View) -> bool {
        view.len() == 0 || self.read_back(file, 0, SAMPLE).ok().is_none_or(|start| is_text(&start))
    }

    /// Fails if the place of a handle's last append is a hole: the file was stretched past it while this
    /// rank was out of reach.
    pub(super) fn ensure_not_passed(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        let cursor = handle.appender.cursor.as_ref();
        let Some(claim) = cursor.and_then(|cursor| cursor.last()) else { return Ok(()) };
        // A file that its user may not read cannot be checked.
        let found = match self.found_for(caller, handle, claim) {
            Err(error) if error.errno() == Errno::ACCESS => return Ok(()),
            found => found?,
        };
        let is_hole = found.len() == claim.len && found.iter().all(|byte| *byte == 0);
        if !is_hole || crc32fast::hash(&found) == claim.crc || self.was_replaced(handle, claim) {
            return Ok(());
        }
        Err(self.moved(handle))
    }

    fn was_replaced(&self, handle: &Handle, claim: Claim) -> bool {
        self.appends.was_edited(&handle.appender, claim, claim.offset..claim.end())
    }

    fn moved(&self, handle: &Handle) -> Error {
        let message = format!(
            "a program's writes to {:?} were taken for appends, and do not lie at the offsets that it \
             relies on; if it means its offsets, give the file pointer = \"private\"",
            self.names.path(&handle.node)
        );
        self.warnings.add(message.clone());
        Error::new(Errno::SPIPE, message)
    }

    /// Leaves the file, which can then come to rest, and be written directly.
    fn turn_positional(&self, caller: &Caller, handle: &Handle) -> Result<Way> {
        let listing = self.current(caller, handle)?.1.listing;
        handle.appender.cursor.iter().for_each(|cursor| cursor.turn_positional());
        handle.appender.close();
        if let Some(file) = listing.file().filter(|_| listing.is_active()) {
            self.waits.engine().submit(Command::Ask(file, Ask::Barrier(Purpose::Dismiss)), drop);
        }
        Ok(Way::Positional)
    }

    /// Before a change up to `end` that is out of sequence. Fails if earlier writes were moved.
    pub(super) fn turn(&self, caller: &Caller, handle: &Handle, end: u64) -> Result<Way> {
        let claim = handle.appender.cursor.as_ref().and_then(|cursor| cursor.claim(end));
        if self.is_in_place(caller, handle, claim.filter(|it| !self.was_replaced(handle, *it)))? {
            return self.turn_positional(caller, handle);
        }
        Err(self.moved(handle))
    }

    /// Another descriptor has written past the end of the file, so this one's writes may be positional too.
    pub(super) fn reconsider(&self, caller: &Caller, handle: &Handle) -> Result<Way> {
        let cursor = handle.appender.cursor.as_ref().expect("only a cursor counts stretches");
        if self.is_in_place(caller, handle, cursor.claim(u64::MAX))? {
            return self.turn_positional(caller, handle);
        }
        cursor.keep_appending();
        Ok(Way::Append(None))
    }

    /// Warns if a positional write is meant for the end of the file, where another writer's bytes now are.
    pub(super) fn look_for_clash(
        &self,
        handle: &Handle,
        (file, view): (&File, &View),
        offset: u64,
        bytes: &[u8],
    ) {
        let (end, sample) = (offset + bytes.len() as u64, &bytes[..bytes.len().min(SAMPLE)]);
        let size = told(&handle.node).fetch_max(end.max(view.len()), Relaxed);
        // Databases do go back to where they stopped, but they ask for the size first, or write no text.
        let at_end = offset == size || (offset == handle.frontier.load(Relaxed) && is_text(sample));
        let is_taken = |found: Vec<u8>| found.iter().any(|byte| *byte != 0) && found != sample;
        let clashes = at_end
            && view.len() > offset
            && self.read_back(file, offset, sample.len()).is_ok_and(is_taken);
        let follows = at_end && view.len() <= offset;
        handle.frontier.store(if follows { end } else { u64::MAX }, Relaxed);
        if clashes {
            let path = self.names.path(&handle.node);
            let rule = shared_rule(&path.file_name().unwrap_or_default().to_string_lossy());
            self.warnings.add(format!(
                "writers have overwritten each other's output in {path:?}; if they mean to append, \
                 add this to the configuration: {rule}"
            ));
        }
    }
}
