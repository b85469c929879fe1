//! What plaitfs stores in the backing. `docs/internals/formats.md` gives the byte layouts.
//!
//! Bodies are postcard, which has no field names: a released struct or variant never changes. New data
//! goes in a new variant at the end of its enum, or under a new version.

pub mod envelope;
pub(crate) mod fields;
pub mod frame;
pub mod index;
pub mod label;
pub mod layout;
pub mod listing;
pub mod position;

use serde::{Deserialize, Serialize};

/// The version of every format and message that this release writes.
pub const VERSION: u16 = 1;

/// The process that appended a record.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "StoredWriter", into = "StoredWriter")]
pub struct Writer {
    /// Zero if the process is outside the daemon's pid namespace.
    pub pid: u32,
    pub task: Option<u32>,
    /// Never zero.
    pub job: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct StoredWriter(u32, Place);

/// The first two are encoded as the `Option` that release 1 has here.
#[derive(Serialize, Deserialize)]
enum Place {
    Unknown,
    Task(u32),
    Job(u32),
    TaskAndJob(u32, u32),
}

impl From<Writer> for StoredWriter {
    fn from(Writer { pid, task, job }: Writer) -> Self {
        let place = match (task, job) {
            (None, None) => Place::Unknown,
            (Some(task), None) => Place::Task(task),
            (None, Some(job)) => Place::Job(job),
            (Some(task), Some(job)) => Place::TaskAndJob(task, job),
        };
        Self(pid, place)
    }
}

impl From<StoredWriter> for Writer {
    fn from(StoredWriter(pid, place): StoredWriter) -> Self {
        let (task, job) = match place {
            Place::Unknown => (None, None),
            Place::Task(task) => (Some(task), None),
            Place::Job(job) => (None, Some(job)),
            Place::TaskAndJob(task, job) => (Some(task), Some(job)),
        };
        Self { pid, task, job }
    }
}
