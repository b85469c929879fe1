//! The one entry of a file's pointer directory, whose name is the shared read pointer.

use std::fmt;

use super::VERSION;
use super::envelope::too_new;
use super::frame::Birth;
use crate::{Error, RankId, Result};

/// How many moves a name remembers. With more it would not fit in 255 bytes.
const REMEMBERED_MOVES: usize = 8;

/// Renaming it is a compare-and-swap, since no name recurs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// Counts the moves.
    pub serial: u64,
    pub offset: u64,
    /// Of the file that the offset is in.
    pub birth: Birth,
    /// Changes when the file is cut short, after which an offset may mean other bytes.
    pub era: u32,
    /// The rank at which the tasks of an ordered read meet.
    pub host: RankId,
    /// A random number for each of the latest moves, newest first.
    pub moves: Vec<u64>,
}

impl Position {
    /// The position after one more move, so far with nothing changed.
    pub fn next(&self, nonce: u64) -> Self {
        let moves = [nonce].into_iter().chain(self.moves.iter().copied()).take(REMEMBERED_MOVES);
        Self { serial: self.serial + 1, moves: moves.collect(), ..*self }
    }

    /// Whether this has come by way of `earlier`. None if it no longer remembers.
    pub fn follows(&self, earlier: &Self) -> Option<bool> {
        let Some(since) = self.serial.checked_sub(earlier.serial) else { return Some(false) };
        self.moves.get(since as usize).map(|nonce| Some(nonce) == earlier.moves.first())
    }

    pub fn parse(name: &str) -> Result<Self> {
        let fields: Vec<&str> = name.split('.').collect();
        if let ["head", version, ..] = fields[..]
            && version.parse().is_ok_and(|version: u16| version > VERSION)
        {
            return Err(too_new("shared pointer"));
        }
        let parsed = || {
            let ["head", _, serial, offset, birth, era, host, moves] = fields[..] else {
                return None;
            };
            let birth = match birth.split_at_checked(1)? {
                ("u", "") => Birth::Unknown,
                ("t", time) => Birth::Time(time.parse().ok()?),
                ("h", crc) => Birth::Handle(crc.parse().ok()?),
                _ => return None,
            };
            let moves = moves.split('-').map(|nonce| u64::from_str_radix(nonce, 16).ok());
            Some(Self {
                serial: serial.parse().ok().filter(|serial| *serial < u64::MAX)?,
                offset: offset.parse().ok()?,
                birth,
                era: u32::from_str_radix(era, 16).ok()?,
                host: host.parse().ok()?,
                moves: moves.collect::<Option<_>>()?,
            })
        };
        parsed().ok_or_else(|| Error::damaged(format!("{name:?} is not a shared pointer")))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let birth = match self.birth {
            Birth::Unknown => "u".into(),
            Birth::Time(time) => format!("t{time}"),
            Birth::Handle(crc) => format!("h{crc}"),
        };
        let moves: Vec<_> = self.moves.iter().map(|nonce| format!("{nonce:x}")).collect();
        let Self { serial, offset, era, host, .. } = self;
        write!(f, "head.{VERSION}.{serial}.{offset}.{birth}.{era:x}.{host}.{}", moves.join("-"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Position {
        Position {
            serial: 7,
            offset: 90,
            birth: Birth::Time(-3),
            era: u32::MAX,
            host: RankId(255),
            moves: vec![10, 1],
        }
    }

    #[test]
    fn version_1_keeps_its_spelling() {
        let name = "head.1.7.90.t-3.ffffffff.000000000000000000000000000000ff.a-1";
        assert_eq!((sample().to_string(), Position::parse(name)), (name.into(), Ok(sample())));
    }

    #[test]
    fn the_longest_name_fits_a_directory_entry() {
        let mut position = Position {
            serial: u64::MAX - 99,
            offset: u64::MAX,
            birth: Birth::Time(i64::MIN),
            ..sample()
        };
        (0..20).for_each(|_| position = position.next(u64::MAX));
        assert!(position.to_string().len() <= 255);
    }

    #[test]
    fn a_mover_can_tell_from_a_later_name_whether_it_won() {
        let (won, lost) = (sample().next(2), sample().next(3));
        let later = won.next(4).next(5);
        assert_eq!([won.follows(&won), later.follows(&won)], [Some(true); 2]);
        assert_eq!([later.follows(&lost), sample().follows(&won)], [Some(false); 2]);
        assert_eq!((6..12).fold(later, |it, nonce| it.next(nonce)).follows(&won), None);
    }

    #[test]
    fn a_newer_version_is_not_taken_for_damage() {
        assert!(Position::parse("head.2.x").unwrap_err().to_string().contains("newer plaitfs"));
        assert!(Position::parse("head.1.x").unwrap_err().is_damage());
    }
}
