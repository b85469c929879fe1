//! Sends the outcome of a call as its request's reply.

use std::time::Duration;

use fuser::{Generation, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyWrite, ReplyXattr};
use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

use super::convert::file_attr;
use crate::fs::{Attr, Fs};

/// The kernel caches no name and no attribute, since another rank may change either at any time.
pub const TTL: Duration = Duration::ZERO;

pub fn errno(fs: &Fs, error: &Error) -> fuser::Errno {
    if error.errno() == Errno::STALE {
        fs.note_stale();
    }
    fuser::Errno::from_i32(error.errno().raw_os_error())
}

pub fn send_empty(fs: &Fs, reply: ReplyEmpty, outcome: Result<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(fs, &error)),
    }
}

pub fn send_written(fs: &Fs, reply: ReplyWrite, bytes: &[u8], outcome: Result<()>) {
    match outcome {
        Ok(()) => reply.written(bytes.len() as u32),
        Err(error) => reply.error(errno(fs, &error)),
    }
}

pub fn send_entry(fs: &Fs, reply: ReplyEntry, outcome: Result<Attr>) {
    match outcome {
        Ok(attr) => reply.entry(&TTL, &file_attr(&attr), Generation(0)),
        Err(error) => reply.error(errno(fs, &error)),
    }
}

pub fn send_attr(fs: &Fs, reply: ReplyAttr, outcome: Result<Attr>) {
    match outcome {
        Ok(attr) => reply.attr(&TTL, &file_attr(&attr)),
        Err(error) => reply.error(errno(fs, &error)),
    }
}

/// A `size` of zero asks only how long the value is.
pub fn send_xattr(
    fs: &Fs,
    reply: ReplyXattr,
    size: u32,
    fill: impl FnOnce(&mut [u8]) -> Result<usize>,
) {
    let mut value = vec![0; size as usize];
    match fill(&mut value) {
        Ok(len) if size == 0 => reply.size(len as u32),
        Ok(len) => reply.data(&value[..len]),
        Err(error) => reply.error(errno(fs, &error)),
    }
}
