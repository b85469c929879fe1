//! Runs a command in place, from outside its namespace.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, ExitCode};

use plaitfs_engine::{Context, Error, Result};
use rustix::io::{Errno, FdFlags, fcntl_setfd};

use super::namespaces::UserNamespace;
use super::watch::Watch;
use super::{ENTER, Program, exit_code};
use crate::control::MERGE_TIME;
use crate::places::{JOB, Places};
use crate::signals::forwarding_signals;

/// Adds the way out to an error about namespaces.
pub fn refusal(backing: &Path, error: Error) -> Error {
    let advice = format!(
        "name a mountpoint, and have the command use that: \
        plait run {backing:?} /tmp/plait-${JOB} -- COMMAND"
    );
    Error::new(
        error.errno(),
        format!("cannot show the mount at {backing:?} itself: {error}; {advice}"),
    )
}

pub fn run(places: &Places, users: Option<&UserNamespace>, command: &Program) -> Result<ExitCode> {
    let mut watch = None;
    let status = forwarding_signals(|| {
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut helper = ENTER.command()?;
        helper.arg(theirs.as_raw_fd().to_string()).args([&places.backing, &places.mountpoint]);
        helper.args(users.map(UserNamespace::path)).arg("--").args(command.words);
        helper.envs(command.variable.clone());
        let mut child = helper.spawn().context(|| "cannot start the command")?;
        drop(theirs);
        match admit(&child, ours, &places.backing) {
            Ok(started) => watch = started,
            Err(error) => {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(error);
            }
        }
        Ok(child)
    });
    watch.map_or(Ok(()), Watch::finish).and(status.map(exit_code))
}

/// Lets the helper become the command once its mount is watched. None if it has failed, and said why.
fn admit(helper: &Child, mut socket: UnixStream, dir: &Path) -> Result<Option<Watch>> {
    // To open the command's output again may take a merge.
    socket.set_read_timeout(Some(MERGE_TIME))?;
    match socket.read_exact(&mut [0]) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
            let late = format!(
                "the mount was not at {dir:?} after {MERGE_TIME:?}; does the backing hang?"
            );
            return Err(Error::new(Errno::TIMEDOUT, late));
        }
        Err(_) => return Ok(None),
    }
    let watch = Watch::start(helper.id(), dir)?;
    // If a signal has ended the helper, its status tells.
    let _ = socket.write_all(&[0]);
    Ok(Some(watch))
}
