//! `plait exec`: runs a command whose appends bypass the kernel.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use plaitfs_engine::{Context, Result};
use plaitfs_preload::LIBRARY;
use rustix::fs::StatVfsMountFlags;

use crate::cli::{self, invalid};

/// Where the library may be kept, before `TMPDIR` is tried. The first is the same on every node, for
/// launchers that pass `LD_PRELOAD` on, and is not cleared when a job ends.
const PLACES: [&str; 3] = ["/var/tmp", "/tmp", "/dev/shm"];
/// The dynamic linker splits `LD_PRELOAD` at the first two, and expands the third.
const SPECIAL: &[u8] = b" :$";

/// Replaces this process with the command.
pub fn exec(command: &[OsString]) -> Result<ExitCode> {
    let error = Command::new(&command[0]).args(&command[1..]).envs([bypass()?]).exec();
    Err(error)
        .context(|| format!("cannot run {:?}", command[0]))
        .or_else(|error| Ok(cli::cannot_run(error)))
}

/// Installs the library, and gives the environment variable that preloads it.
pub fn bypass() -> Result<(&'static str, OsString)> {
    let name = "LD_PRELOAD";
    Ok((name, preloading(std::env::var_os(name).unwrap_or_default(), &install()?)))
}

/// Writes the library, for programs that are to be linked with it.
pub fn write_library(dir: &Path) -> Result<()> {
    let written = fs::create_dir_all(dir)
        .map_err(Into::into)
        .and_then(|()| put(dir, &dir.join("libplait.so")));
    written.context(|| format!("cannot write libplait.so in {dir:?}"))
}

/// In one step, since running programs may have the old one mapped.
fn put(dir: &Path, library: &Path) -> Result<()> {
    let mut new = tempfile::NamedTempFile::new_in(dir)?;
    new.write_all(LIBRARY)?;
    new.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
    Ok(new.persist(library).map(drop).map_err(|failure| failure.error)?)
}

/// The library comes last, so that tools that watch `write` still see it.
fn preloading(mut list: OsString, library: &Path) -> OsString {
    let ours = library.as_os_str().as_encoded_bytes();
    if !list.as_encoded_bytes().split(|byte| b" :".contains(byte)).any(|entry| entry == ours) {
        list.push(if list.is_empty() { "" } else { ":" });
        list.push(library);
    }
    list
}

/// Puts the library in the first place that will do, unless it is there.
fn install() -> Result<PathBuf> {
    let places =
        PLACES.map(PathBuf::from).into_iter().chain(std::env::var_os("TMPDIR").map(Into::into));
    let mut reasons = Vec::new();
    for place in places {
        match install_in(&place) {
            Ok(library) => return Ok(library),
            Err(error) => reasons.push(format!("{place:?}: {error}")),
        }
    }
    Err(invalid(format!(
        "there is nowhere to keep the library to preload ({}); set TMPDIR to a directory that allows programs",
        reasons.join("; ")
    )))
}

fn install_in(place: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let dir = std::path::absolute(place)?.join(format!("plait-preload-{user}"));
    if dir.as_os_str().as_encoded_bytes().iter().any(|byte| SPECIAL.contains(byte)) {
        return Err(invalid("LD_PRELOAD cannot hold a space, a colon or a dollar sign"));
    }
    if rustix::fs::statvfs(place)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(invalid("it is mounted noexec"));
    }
    // All may read it, since a child may change its user id.
    if DirBuilder::new().mode(0o700).create(&dir).is_ok() {
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755))?;
    }
    let meta = fs::symlink_metadata(&dir)?;
    if !meta.is_dir() || meta.uid() != user || meta.mode() & 0o022 != 0 {
        return Err(invalid(format!("{dir:?} is not this user's own directory")));
    }
    let library = dir.join(format!("{:08x}.so", crc32fast::hash(LIBRARY)));
    if !fs::read(&library).is_ok_and(|bytes| bytes == LIBRARY) {
        put(&dir, &library)?;
    }
    Ok(library)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_joins_an_existing_list_once() {
        let with = |list: &str| preloading(list.into(), Path::new("/x/a.so"));
        assert_eq!(with(""), "/x/a.so");
        assert_eq!(with("b.so c.so"), "b.so c.so:/x/a.so");
        assert_eq!(with("b.so /x/a.so:c.so"), "b.so /x/a.so:c.so");
    }

    #[test]
    fn a_damaged_library_is_replaced_and_an_unsafe_place_is_passed_over() {
        let place = tempfile::tempdir().unwrap();
        let library = install_in(place.path()).unwrap();
        fs::write(&library, "cut short").unwrap();
        assert!(fs::read(install_in(place.path()).unwrap()).unwrap() == LIBRARY);

        let refusal = |place: &Path| install_in(place).unwrap_err().to_string();
        fs::set_permissions(library.parent().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
        assert!(refusal(place.path()).contains("not this user's own"));
        assert!(refusal(&place.path().join("a b")).contains("a space"));
    }
}
