//! The commands that are made of the client library: `plait ordered` and `plait take`.

mod ordered;
mod take;

use std::io::{self, Write};
use std::path::Path;

use plaitfs_client::{self as client, File, Mode};
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

pub use self::ordered::Ordered;
pub use self::take::Take;
use crate::cli::invalid;

/// Never `EPIPE`: what was taken and could not be printed is lost, which is no quiet success.
fn failure(error: client::Error) -> Error {
    match error {
        client::Error::NoGroup => invalid(format!("{error}; pass --task and --tasks")),
        client::Error::Uncertain(message) => Error::new(Errno::INPROGRESS, message),
        error => Error::new(Errno::IO, error.to_string()),
    }
}

fn open(path: &Path, mode: Mode) -> Result<File> {
    File::open(path, mode).map_err(failure).context(|| format!("cannot open {path:?}"))
}

/// Prints what `read` gives, and passes on its count.
fn to_stdout(read: impl FnOnce(&mut dyn Write) -> client::Result<u64>) -> Result<u64> {
    let mut output = io::stdout().lock();
    read(&mut output).and_then(|count| Ok(output.flush().map(|()| count)?)).map_err(failure)
}
