//! The kernel's mount table, which answers even when a mount's daemon does not.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plaitfs_engine::{Context, Result};

/// A line of the mount table.
pub struct Filesystem {
    pub kind: String,
    pub options: String,
}

/// The type of the filesystem that is mounted at a canonical path, if one is.
pub fn mounted_at(path: &Path) -> Result<Option<String>> {
    Ok(first_mounted([path])?.map(|filesystem| filesystem.kind))
}

/// The filesystem that holds a canonical path.
pub fn filesystem_of(path: &Path) -> Result<Filesystem> {
    // A chroot's own root is in no line.
    let unknown = || Filesystem { kind: "an unlisted filesystem".into(), options: String::new() };
    Ok(first_mounted(path.ancestors())?.unwrap_or_else(unknown))
}

fn first_mounted<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<Option<Filesystem>> {
    let escape = |byte: &u8| {
        if b" \t\n\\".contains(byte) { format!("\\{byte:03o}").into_bytes() } else { vec![*byte] }
    };
    let table = fs::read("/proc/self/mounts").context(|| "cannot read /proc/self/mounts")?;
    Ok(paths.into_iter().find_map(|path| {
        let wanted: Vec<u8> = path.as_os_str().as_bytes().iter().flat_map(escape).collect();
        table.split(|byte| *byte == b'\n').rev().find_map(|line| {
            let mut fields = line.split(|byte| *byte == b' ').skip(1);
            let found = fields.next()? == wanted;
            let mut next =
                || String::from_utf8_lossy(fields.next().unwrap_or_default()).into_owned();
            found.then(|| Filesystem { kind: next(), options: next() })
        })
    }))
}
