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
}

impl Error {
    pub fn new(errno: Errno, message: impl Into<String>) -> Self {
        Self { errno: errno.raw_os_error(), message: message.into() }
    }

    /// Stored bytes that fail their checks.
    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(Errno::BADMSG, message)
    }

    pub fn errno(&self) -> Errno {
        // The number may come from a peer, and `Errno` holds only real ones.
        if (1..4096).contains(&self.errno) {
            Errno::from_raw_os_error(self.errno)
        } else {
            Errno::IO
        }
    }

    pub fn is_missing(&self) -> bool {
        matches!(self.errno(), Errno::NOENT | Errno::STALE)
    }

    pub fn is_damage(&self) -> bool {
        self.errno() == Errno::BADMSG
    }

    pub fn is_no_space(&self) -> bool {
        matches!(self.errno(), Errno::NOSPC | Errno::DQUOT)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self { errno: error.raw_os_error().unwrap_or(libc::EIO), message: error.to_string() }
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
            Error { errno: cause.errno, message: format!("{}: {}", doing(), cause.message) }
        })
    }
}
