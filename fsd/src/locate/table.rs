//! The kernel's mount table, which answers even when a mount's daemon does not.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plaitfs_engine::{Context, Result};

/// A line of the mount table.
pub struct Filesystem {
    pub kind: String,
    pub options: String,
}

impl Filesystem {
    pub fn is_ours(&self) -> bool {
        self.kind == "fuse.plait"
    }
}

/// The type of the filesystem that is mounted at a canonical path, if one is.
pub fn mounted_at(path: &Path) -> Result<Option<String>> {
    Ok(Table::of("self")?.first_mounted([path])?.map(|filesystem| filesystem.kind))
}

/// The filesystem that holds a canonical path.
pub fn filesystem_of(path: &Path) -> Result<Filesystem> {
    // A chroot's own root is in no line.
    let unknown = || Filesystem { kind: "an unlisted filesystem".into(), options: String::new() };
    Ok(Table::of("self")?.first_mounted(path.ancestors())?.unwrap_or_else(unknown))
}

/// The mounts of one namespace, which lives at least as long as this. A poll for priority data tells of changes.
pub struct Table(File);

impl Table {
    pub fn of(process: impl std::fmt::Display) -> Result<Self> {
        let path = format!("/proc/{process}/mounts");
        File::open(&path).map(Self).context(|| format!("cannot read {path}"))
    }

    /// What is uppermost at the first of these canonical paths that has a mount.
    pub fn first_mounted<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Option<Filesystem>> {
        let (mut file, mut table) = (&self.0, Vec::new());
        file.rewind()
            .and_then(|()| file.read_to_end(&mut table))
            .context(|| "cannot read the mount table")?;
        let escape = |byte: &u8| {
            if b" \t\n\\".contains(byte) {
                format!("\\{byte:03o}").into_bytes()
            } else {
                vec![*byte]
            }
        };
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
}

impl AsFd for Table {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
