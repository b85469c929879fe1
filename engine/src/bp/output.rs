//! The files of an export. They have temporary names until all of them are complete.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::indices::{FOOTER_LEN, LABEL};
use crate::{Error, Result};

pub struct Output {
    path: PathBuf,
    index: NamedTempFile,
    subfiles: Vec<NamedTempFile>,
}

impl Output {
    /// As with `cp`, the files are no more readable than `source`.
    pub fn create(path: &Path, subfiles: Option<u32>, source: &File) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let source = source.metadata()?;
        if path.extension().is_some_and(|ending| ["h5", "aca", "ats"].iter().any(|e| ending == *e))
        {
            let message = "ADIOS2 takes that ending for another format; end the name in .bp";
            return Err(Error::new(Errno::INVAL, message));
        }
        if !may_replace(&path, &source)? {
            let message =
                "it exists, and is not an earlier export; remove it or choose another name";
            return Err(Error::new(Errno::EXIST, message));
        }
        let dir = path.parent().ok_or(Errno::ISDIR)?;
        // The error for a missing directory should not name a temporary file.
        fs::metadata(dir)?;
        let mode = Permissions::from_mode(source.mode() & 0o666 | 0o600);
        let mut builder = tempfile::Builder::new();
        builder.prefix("plait-export-").suffix(".partial").permissions(mode);
        let subfiles = (0..subfiles.unwrap_or(0)).map(|_| builder.tempfile_in(dir));
        let subfiles = subfiles.collect::<io::Result<_>>()?;
        Ok(Self { index: builder.tempfile_in(dir)?, subfiles, path })
    }

    pub fn dir(&self) -> &Path {
        self.path.parent().expect("the files were made in it")
    }

    pub fn index_file(&self) -> &File {
        self.index.as_file()
    }

    pub fn data_files(&self) -> Vec<&File> {
        if self.subfiles.is_empty() {
            return vec![self.index_file()];
        }
        self.subfiles.iter().map(NamedTempFile::as_file).collect()
    }

    pub fn publish(self) -> Result<()> {
        let with_ending = |path: &Path, ending: &str| {
            PathBuf::from([path.as_os_str(), ending.as_ref()].into_iter().collect::<OsString>())
        };
        let dir = with_ending(&self.path, ".dir");
        let stem = dir.join(self.path.file_name().ok_or(Errno::ISDIR)?);
        let subfile = |number: usize| with_ending(&stem, &format!(".{number}"));
        let closed = |file: NamedTempFile| {
            let (file, name) = file.into_parts();
            close(file).map(|()| name)
        };
        let subfiles = self.subfiles.into_iter().map(closed).collect::<io::Result<Vec<_>>>()?;
        let index = closed(self.index)?;
        // Earlier indices must never be read with the new data.
        if fs::remove_file(&self.path).is_ok() {
            (0..).take_while(|number| fs::remove_file(subfile(*number)).is_ok()).for_each(drop);
            let _ = fs::remove_dir(&dir);
        }
        if !subfiles.is_empty() {
            fs::create_dir_all(&dir)?;
        }
        for (number, name) in subfiles.into_iter().enumerate() {
            name.persist(subfile(number)).map_err(io::Error::from)?;
        }
        Ok(index.persist(&self.path).map_err(io::Error::from)?)
    }
}

/// Swapped arguments must not cost anybody a file.
fn may_replace(path: &Path, source: &fs::Metadata) -> io::Result<bool> {
    let found = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
        found => found?,
    };
    if !found.is_file() || (found.dev(), found.ino()) == (source.dev(), source.ino()) {
        return Ok(false);
    }
    let Some(footer) = found.len().checked_sub(FOOTER_LEN) else { return Ok(found.len() == 0) };
    let mut label = [0; LABEL.len()];
    File::open(path)?.read_exact_at(&mut label, footer)?;
    Ok(label == *LABEL)
}

/// NFS reports a full disk only now, and dropping a file would hide it.
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor was ours alone, and is not used again.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
