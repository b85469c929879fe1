//! How every command prints, fails and ends.

use std::io::Write;
use std::process::ExitCode;

use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

pub fn invalid(message: impl ToString) -> Error {
    Error::new(Errno::INVAL, message.to_string())
}

/// Prints to standard output. A closed pipe is an error that [`exit`] keeps quiet about.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(write!(std::io::stdout(), "{text}")?)
}

/// One line on standard error, in one write, so that the lines of ranks under one launcher do not mix.
pub fn warn(text: impl std::fmt::Display) {
    let line = format!("plait: {}\n", text.to_string().replace('\n', " "));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Turns an outcome into an exit status, and an error into one line.
pub fn exit(outcome: Result<ExitCode>, failure: u8) -> ExitCode {
    match outcome {
        Ok(status) => status,
        Err(error) if error.errno() == Errno::PIPE => ExitCode::SUCCESS,
        Err(error) => {
            warn(error);
            ExitCode::from(failure)
        }
    }
}

/// Reports a user's command that did not start, and gives the status that a shell would.
pub fn cannot_run(error: Error) -> ExitCode {
    let status = if error.errno() == Errno::NOENT { 127 } else { 126 };
    exit(Err(error), status)
}
