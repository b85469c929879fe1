//! MPI-IO's shared file pointer, for programs with no MPI, on a plaitfs mount.
//!
//! | Call | Like | Does |
//! |---|---|---|
//! | [`File::write_shared`] | `MPI_File_write_shared` | appends |
//! | [`File::write_ordered`] | `MPI_File_write_ordered` | appends one part from each task, in task order |
//! | [`File::read_shared`] | `MPI_File_read_shared` | takes what comes next; no other caller gets it |
//! | [`File::read_ordered`] | `MPI_File_read_ordered` | gives each task its share, in task order |
//! | [`File::read_at`] | `MPI_File_read_at` | reads at an offset |
//! | [`File::read_at_all`] | `MPI_File_read_at_all` | the same, but the ranks share the reading of the backing |
//! | [`File::sync`] | `MPI_File_sync` | puts this rank's appends on stable storage |
//!
//! Each has a `start_` form, which returns a [`Request`] at once. Unlike in MPI, writes always go to the
//! end of the file, and only reads move the shared pointer.
//!
//! # Examples
//!
//! A work queue, which any number of processes on any nodes may serve:
//!
//! ```
//! use plaitfs_client::{Amount, File, Mode, View};
//! # let cluster = plaitfs_tests::Cluster::of(1).start();
//! # let path = cluster[0].path("jobs");
//!
//! let mut jobs = File::open(&path, Mode::ReadWrite)?;
//! jobs.write_shared(b"one\ntwo\nthree\n")?;
//! jobs.sync()?;
//! assert_eq!(jobs.read_shared(Amount::Lines(2))?, b"one\ntwo\n");
//!
//! // Positional reads leave the pointer alone. This view shows every fourth byte.
//! jobs.set_view(Some(View::new(0, 1, 4)?));
//! let mut bytes = [0; 3];
//! jobs.read_at(&mut bytes, 0)?;
//! assert_eq!(&bytes, b"ott");
//! jobs.set_view(None);
//!
//! assert_eq!(jobs.read_shared(Amount::Lines(2))?, b"three\n");
//! assert!(jobs.read_shared(Amount::Lines(2))?.is_empty());
//! # Ok::<(), plaitfs_client::Error>(())
//! ```
//!
//! Two tasks that write in order and read in order. In a job, each would be a process of its own, and
//! get its place from [`Group::from_env`].
//!
//! ```
//! use plaitfs_client::{Error, File, Group, Mode, Share};
//! # let cluster = plaitfs_tests::Cluster::of(1).start();
//! # let path = cluster[0].path("results");
//!
//! let first = File::open(&path, Mode::ReadWrite)?.in_group(Group::new(0, 2)?);
//! let second = File::open(&path, Mode::ReadWrite)?.in_group(Group::new(1, 2)?);
//!
//! let request = second.start_write_ordered(b"world\n".to_vec())?;
//! assert!(!request.test());
//! assert!(matches!(second.write_ordered(b""), Err(Error::CollectiveOpen)));
//! first.write_ordered(b"hello, ")?;
//! request.wait()?;
//!
//! let request = second.start_read_ordered(Share::Bytes(3))?;
//! assert_eq!(first.read_ordered(Share::Bytes(7))?, b"hello, ");
//! assert_eq!(futures::executor::block_on(request)?, b"wor");
//!
//! let mut all = [0; 64];
//! assert_eq!(first.read_at_all(&mut all, 0)?, 13);
//!
//! // Rounds that are started without waiting land in order, many at a time.
//! let start = |file: &File| ["1", "2", "3"].map(|part| file.start_write_ordered(part.into()));
//! for request in [start(&first), start(&second)].into_iter().flatten() {
//!     request?.wait()?;
//! }
//! assert_eq!(std::fs::read(&path)?, b"hello, world\n112233");
//!
//! // A round that still lacks a task can be left.
//! let request = first.start_write_ordered(b"never".to_vec())?;
//! assert!(matches!(request.cancel(), Err(Error::Cancelled)));
//! # Ok::<(), Error>(())
//! ```

#![deny(missing_docs)]

mod error;
mod file;
mod group;
mod handle;
#[doc(hidden)]
pub mod launcher;
mod queue;
mod request;
mod series;
mod view;
#[doc(hidden)]
pub mod wire;

pub use error::{Error, Result};
pub use file::{File, Mode};
pub use group::Group;
pub use request::Request;
pub use view::View;
pub use wire::{Amount, Share};
