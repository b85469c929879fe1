//! Appends in disguise: writes without `O_APPEND`, at the offset where their program was told that the
//! file ends. Fortran's `position='append'` and Java's `seek(length())` make them.

use parking_lot::Mutex;
use plaitfs_engine::journal::is_text;

/// Of the sizes that a descriptor is shown between two writes, the first and last few are kept.
const MAX_SHOWN: usize = 16;

/// How to make a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// With the count of [stretches](plaitfs_engine::journal::Journal::stretches) that it relies on.
    Append(Option<u64>),
    Positional,
    /// The descriptor turns out to be positional, which is too late if its bytes have been moved.
    Turn,
}

/// A write, as the program believes it to lie in the file.
#[derive(Clone, Copy)]
pub struct Claim {
    pub offset: u64,
    pub len: usize,
    pub crc: u32,
}

pub struct Cursor {
    /// The process that opened the file.
    pub pid: u32,
    /// No rule asked for this, so only text counts.
    guesses: bool,
    run: Mutex<Run>,
}

#[derive(Default)]
struct Run {
    positional: bool,
    /// None once the descriptor is known to append.
    stretches: Option<u64>,
    /// The offsets that its appends have named, and the last of those. If that is in place, all are.
    start: u64,
    end: u64,
    last: Option<Claim>,
    shown: Vec<u64>,
}

impl Run {
    fn is_end(&self, offset: u64, also: u64) -> bool {
        // An offset within its own appends is a seek back, whatever the size once was.
        let is_outside = self.last.is_none() || !(self.start..self.end).contains(&offset);
        offset == self.end
            || (is_outside && self.shown.contains(&offset))
            || (offset > self.end && offset == also)
    }
}

impl Cursor {
    pub fn new(pid: u32, guesses: bool) -> Self {
        Self { pid, guesses, run: Mutex::default() }
    }

    pub fn joined(&self, stretches: u64) {
        self.run.lock().stretches = Some(stretches);
    }

    /// The file ends here, and the descriptor has appended nothing to it.
    pub fn restart(&self, len: u64) {
        let run = &mut *self.run.lock();
        (run.start, run.end, run.last) = (len, len, None);
        run.shown.clear();
    }

    pub fn show(&self, size: u64) {
        let shown = &mut self.run.lock().shown;
        if !shown.contains(&size) {
            if shown.len() == MAX_SHOWN {
                shown.remove(MAX_SHOWN / 2);
            }
            shown.push(size);
        }
    }

    /// `told` is the size that the kernel has, which is where it puts a write with `RWF_APPEND`.
    pub fn way(&self, offset: u64, bytes: &[u8], told: u64) -> Way {
        let run = self.run.lock();
        let unproven = self.guesses && run.last.is_none();
        match run.is_end(offset, told) {
            _ if run.positional => Way::Positional,
            true if !unproven || is_text(bytes) => Way::Append(run.stretches),
            // A header may be brought up to date between appends.
            false if !unproven && offset + bytes.len() as u64 <= run.start => Way::Positional,
            _ => Way::Turn,
        }
    }

    /// Gives None for a truncation that only ends the file at the descriptor's own position, as Fortran's do.
    pub fn way_to_truncate(&self, len: u64) -> Option<Way> {
        let run = self.run.lock();
        match run.is_end(len, 0) && len > 0 {
            _ if run.positional => Some(Way::Positional),
            true => None,
            false if !self.guesses && (len <= run.start || run.last.is_none()) => {
                Some(Way::Positional)
            }
            false => Some(Way::Turn),
        }
    }

    pub fn appended(&self, offset: u64, bytes: &[u8]) {
        let (crc, run) = (crc32fast::hash(bytes), &mut *self.run.lock());
        if run.last.is_none() || offset < run.start {
            run.start = offset;
        }
        (run.end, run.last) =
            (offset + bytes.len() as u64, Some(Claim { offset, len: bytes.len(), crc }));
        run.shown.clear();
    }

    /// Its last append, if a change from `offset` on can depend on where its appends are.
    pub fn claim(&self, offset: u64) -> Option<Claim> {
        let run = self.run.lock();
        run.last.filter(|_| offset > run.start)
    }

    pub fn turn_positional(&self) {
        self.run.lock().positional = true;
    }

    /// Only another writer's appends move its bytes, and a program that minds offsets makes none.
    pub fn keep_appending(&self) {
        self.run.lock().stretches = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const APPEND: Way = Way::Append(Some(0));

    fn opened_at(len: u64, guesses: bool) -> Cursor {
        let cursor = Cursor::new(1, guesses);
        cursor.joined(0);
        cursor.restart(len);
        cursor
    }

    #[test]
    fn a_guess_needs_text_at_an_end_that_was_shown() {
        let cursor = opened_at(10, true);
        cursor.show(30);
        let ways = [0, 10, 20, 30].map(|offset| cursor.way(offset, b"text", 0));
        assert_eq!(ways, [Way::Turn, APPEND, Way::Turn, APPEND]);
        assert_eq!(cursor.way(10, b"\x7fELF\x02", 0), Way::Turn);
        assert_eq!(opened_at(10, false).way(10, b"\x7fELF\x02", 0), APPEND);
    }

    #[test]
    fn after_an_append_only_the_header_can_be_changed_in_passing() {
        let cursor = opened_at(10, true);
        cursor.appended(10, b"text");
        cursor.show(10);
        let ways = [0, 8, 10, 14, 15].map(|offset| cursor.way(offset, b"more", 0));
        assert_eq!(ways, [Way::Positional, Way::Turn, Way::Turn, APPEND, Way::Turn]);
        assert_eq!([14, 12].map(|len| cursor.way_to_truncate(len)), [None, Some(Way::Turn)]);
        assert_eq!([10, 12].map(|offset| cursor.claim(offset).is_some()), [false, true]);
    }

    #[test]
    fn the_first_size_that_was_shown_outlasts_any_number_of_others() {
        let cursor = opened_at(0, true);
        (1..1000).for_each(|size| cursor.show(size));
        assert_eq!([1, 999].map(|offset| cursor.way(offset, b"text", 0)), [APPEND; 2]);
    }
}
