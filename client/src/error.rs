//! Why a call failed.

use std::io;

/// The outcome of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless it is [`Error::Uncertain`], a failed round has changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The path is not that of a regular file on a mount.
    #[error("it is not a regular file on a plaitfs mount")]
    NotOnMount,
    /// A read, of a handle that was opened for writing only.
    #[error("the handle is not open for reading")]
    WriteOnly,
    /// A write, to a handle that was opened for reading only.
    #[error("the handle is not open for writing")]
    ReadOnly,
    /// An ordered call or `read_at_all`, while the handle's last is running or has yet to be waited for.
    /// Only started ordered writes, in one group, may be open together.
    #[error("a collective call is already open on this handle")]
    CollectiveOpen,
    /// An ordered call, with no group given and no launcher to ask.
    #[error("the task's number and the count of tasks are not known from Slurm, Open MPI or MPICH")]
    NoGroup,
    /// An argument that makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The task's number is already waiting in the round, or the tasks disagree about it.
    #[error("{0}")]
    Refused(String),
    /// The round was not complete in time. The message names the missing tasks.
    #[error("{0}")]
    TimedOut(String),
    /// A rank or the backing failed at the decisive moment, so the round may have taken effect.
    #[error("{0}")]
    Uncertain(String),
    /// The request was cancelled before it had any effect.
    #[error("the request was cancelled")]
    Cancelled,
    /// The handle has too many requests that have not run yet.
    #[error("{} requests are waiting on this handle", crate::queue::MAX_WAITING)]
    TooManyRequests,
    /// The mount, its backing, or the caller's own reader or writer failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// The same failure, for another request.
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::NotOnMount => Self::NotOnMount,
            Self::WriteOnly => Self::WriteOnly,
            Self::ReadOnly => Self::ReadOnly,
            Self::CollectiveOpen => Self::CollectiveOpen,
            Self::NoGroup => Self::NoGroup,
            Self::Invalid(message) => Self::Invalid(message.clone()),
            Self::Refused(message) => Self::Refused(message.clone()),
            Self::TimedOut(message) => Self::TimedOut(message.clone()),
            Self::Uncertain(message) => Self::Uncertain(message.clone()),
            Self::Cancelled => Self::Cancelled,
            Self::TooManyRequests => Self::TooManyRequests,
            Self::Io(error) => Self::Io(match error.raw_os_error() {
                Some(errno) => io::Error::from_raw_os_error(errno),
                None => io::Error::new(error.kind(), error.to_string()),
            }),
        }
    }
}
