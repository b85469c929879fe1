//! The one error type: an errno for the caller of a system call, and a sentence for people.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    errno: i32,
    message: String,
    /// It is not sent to other ranks, for whom any error of ours means only that we cannot serve.
    #[serde(skip)]
    kind: Kind,
}

/// What the protocol may conclude from an error. An errno says none of this, since a backing can give any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Other,
    /// An operation on the backing failed, and may work next time or on another rank.
    Fault,
    Damage,
    /// A rank has not replied, and may yet do what it was asked.
    Silence,
    /// The user's file has lost its last name.
    Nameless,
    /// A rank that can be reached has records that it cannot offer to an epoch.
    Withheld(Hindrance),
}

/// What is wrong with a rank's view of the backing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Hindrance {
    Slow,
    /// It gives errors, or has hung for a deadline.
    Failing,
}

impl Error {
    pub fn new(errno: Errno, message: impl Into<String>) -> Self {
        Self { errno: errno.raw_os_error(), message: message.into(), kind: Kind::Other }
    }

    pub(crate) fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// For a name that may well be there: no program must hear that its own file is not.
    pub(crate) fn unproven(self) -> Self {
        if self.errno() == Errno::NOENT { Self { errno: libc::EIO, ..self } } else { self }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// Stored bytes that fail their checks.
    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(Errno::BADMSG, message).of_kind(Kind::Damage)
    }

    pub fn errno(&self) -> Errno {
        // The number may come from a peer, and `Errno` holds only real ones.
        if (1..4096).contains(&self.errno) {
            Errno::from_raw_os_error(self.errno)
        } else {
            Errno::IO
        }
    }

    /// A hint, and never a fact: see [`crate::store`].
    pub fn is_missing(&self) -> bool {
        matches!(self.errno(), Errno::NOENT | Errno::STALE)
    }

    pub fn is_damage(&self) -> bool {
        self.kind == Kind::Damage
    }

    pub(crate) fn is_silence(&self) -> bool {
        self.kind == Kind::Silence
    }

    /// Whether it is worth trying again at once.
    pub(crate) fn may_pass(&self) -> bool {
        self.kind == Kind::Fault && !self.is_no_space()
    }

    pub fn is_no_space(&self) -> bool {
        matches!(self.errno(), Errno::NOSPC | Errno::DQUOT)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        Self { errno, message: error.to_string(), kind: Kind::Other }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Says what was being done when an error happened, and keeps its errno.
pub trait Context<T> {
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    #[inline]
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            Error { message: format!("{}: {}", doing(), cause.message), ..cause }
        })
    }
}
