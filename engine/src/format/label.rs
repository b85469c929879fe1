//! What a shared pointer's entry holds: how to know its file in a copy of the backing, if that has no index.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use serde::{Deserialize, Serialize};

use super::envelope::Enveloped;
use crate::Result;

const SAMPLE: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// From the top of the backing.
    pub path: Vec<u8>,
    pub len: u64,
    /// In whole seconds, which is all that `tar` keeps. It tells a queue from one that was made again.
    pub modified: i64,
    /// Of the first bytes.
    pub crc: u32,
}

impl Enveloped for Label {
    const MAGIC: [u8; 4] = *b"PLLB";
    const NAME: &str = "label";
}

impl Label {
    /// More than one with the longest path takes.
    pub const MAX_LEN: usize = 64 << 10;

    pub fn of(path: Vec<u8>, file: &File) -> Result<Self> {
        let meta = file.metadata()?;
        let mut start = vec![0; meta.len().min(SAMPLE) as usize];
        file.read_exact_at(&mut start, 0)?;
        Ok(Self { path, len: meta.len(), modified: meta.mtime(), crc: crc32fast::hash(&start) })
    }
}
