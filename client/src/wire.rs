//! What a program and its daemon say to each other: JSON, both ways in the buffer of one `ioctl` on an
//! open file. So a call has the rights of its descriptor, whoever owns the mount.
//!
//! The opcode is the version. A later release adds variants, and changes none.

use std::fs::File;
use std::io;

use plaitfs_lanes::calls;
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Group, Result, View};

pub const LEN: usize = calls::JSON_LEN;
/// The bytes of a small take.
pub const MAX_INLINE: usize = calls::BYTES_LEN;
type Buffer = [u8; LEN + MAX_INLINE];
pub const OPCODE: Opcode = calls::IOCTL as Opcode;

/// Every file on a mount has this attribute.
pub const MOUNT_XATTR: &str = "system.plait.mount";

/// The most that may be written to a part between two [`Call::Stage`].
pub const CHUNK: usize = 4 << 20;

/// The parts in a [`Call::BeginRun`].
pub const MAX_RUN: usize = 2048;

/// How much a shared read takes. It takes less only if no more is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Amount {
    /// A last line with no newline counts once no process has the file open for appending.
    Lines(u64),
    /// Only lines that have their newline.
    WholeLines(u64),
    /// Records, as they were appended. A stretch of bytes that plaitfs did not append counts as one.
    Records(u64),
    /// Bytes of the file, or of the handle's view.
    Bytes(u64),
}

/// What a task gets of an ordered read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Share {
    /// So many bytes from the shared pointer, after those of the tasks before it.
    Bytes(u64),
    /// An even share of the whole file, in whole lines. The pointer is neither used nor moved.
    Even,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    Take {
        amount: Amount,
        view: Option<View>,
    },
    /// Fails if the file has been cut short since a span of this era was given.
    Check(u32),
    Position,
    Seek(u64),
    /// Makes records of what this descriptor has written and left unfinished.
    Seal,
    /// From now on, this descriptor's reads are collective.
    Collect,
    /// Starts a part. From now on, what is written to this descriptor goes into parts.
    Begin,
    /// The same, for the parts of so many rounds in a row, whose lengths follow the JSON. The answer to
    /// their `Write` counts those that have landed, and the others are dropped.
    BeginRun(u16),
    Stage,
    Write(Group),
    Read {
        group: Group,
        share: Share,
        view: Option<View>,
    },
    /// These two follow an [`Answer::Pending`].
    Wait,
    Cancel,
    /// From now on each write through this descriptor is one record, of this task. Fails if the file's size is lazy.
    Task(u32),
    /// Appends the bytes that follow the call, as records with these tasks, processes and lengths.
    Rows(Vec<(u32, u32, usize)>),
    /// Counts the times that this rank's records may have joined late, since [`Call::Task`].
    Late,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done(Span),
    Pending,
    Failed { errno: i32, message: String },
}

/// Offsets in the file or view, and how many of the units that were asked for lie between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub count: u64,
    /// For [`Call::Check`], if the span is from the pointer and its bytes do not come with it.
    pub era: Option<u32>,
}

impl Answer {
    pub fn failed(errno: Errno, message: &str) -> Self {
        // JSON may take six bytes for one.
        let message = message[..message.floor_char_boundary(LEN / 6 - 20)].to_owned();
        Self::Failed { errno: errno.raw_os_error(), message }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(value).expect("these types have no map");
    bytes.resize(LEN, b' ');
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    // This stops where the padding starts.
    let mut json = serde_json::Deserializer::from_slice(&bytes[..bytes.len().min(LEN)]);
    T::deserialize(&mut json).map_err(|error| {
        io::Error::other(format!("the program and plaitd differ in version: {error}"))
    })
}

/// None while a round is pending. `file` must be on a mount.
pub(crate) fn call(file: &File, call: &Call) -> Result<Option<Span>> {
    call_for_bytes(file, call, &mut [0; _]).map(|answer| answer.map(|(span, _)| span))
}

/// Makes a [`Call::BeginRun`].
pub(crate) fn begin_run(file: &File, parts: &[&[u8]]) -> Result<()> {
    assert!(parts.len() <= MAX_RUN);
    let mut buffer: Buffer = [0; _];
    for (field, part) in buffer[LEN..].as_chunks_mut().0.iter_mut().zip(parts) {
        *field = u32::try_from(part.len()).expect("a longer part goes alone").to_le_bytes();
    }
    call_for_bytes(file, &Call::BeginRun(parts.len() as u16), &mut buffer).map(drop)
}

/// The lengths that follow the JSON of a [`Call::BeginRun`].
pub fn run_lengths(rest: &[u8], count: u16) -> Vec<u32> {
    let (fields, _) = rest.as_chunks();
    fields.iter().take(count.into()).copied().map(u32::from_le_bytes).collect()
}

/// Also gives what follows the answer.
pub(crate) fn call_for_bytes<'a>(
    file: &File,
    call: &Call,
    buffer: &'a mut Buffer,
) -> Result<Option<(Span, &'a [u8])>> {
    buffer[..LEN].copy_from_slice(&encode(call));
    // SAFETY: FUSE reads and writes as many bytes as the opcode states, which is the buffer's length.
    match unsafe { ioctl(file, Updater::<OPCODE, _>::new(buffer)) } {
        Ok(()) => {}
        Err(Errno::NOTTY) => {
            return Err(io::Error::other("the mount's plaitd is too old for this").into());
        }
        Err(errno @ (Errno::NOTCONN | Errno::CONNABORTED)) => {
            let message = "the mount's daemon died";
            return Err(match call {
                Call::Write(_) | Call::Read { .. } | Call::Wait | Call::Cancel => Error::Uncertain(
                    format!("{message}, so the round may or may not have happened"),
                ),
                _ => io::Error::new(errno.kind(), message).into(),
            });
        }
        Err(errno) => return Err(Error::Io(errno.into())),
    }
    let (errno, message) = match decode(buffer)? {
        Answer::Done(span) => return Ok(Some((span, &buffer[LEN..]))),
        Answer::Pending => return Ok(None),
        Answer::Failed { errno, message } => (io::Error::from_raw_os_error(errno), message),
    };
    Err(match Errno::from_io_error(&errno) {
        Some(Errno::EXIST) => Error::Refused(message),
        Some(Errno::TIMEDOUT) => Error::TimedOut(message),
        Some(Errno::INPROGRESS) => Error::Uncertain(message),
        Some(Errno::CANCELED) => Error::Cancelled,
        _ => io::Error::new(errno.kind(), message).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_spelling() {
        let (group, view) =
            (Group::new(1, 2).unwrap().named("g").unwrap(), View::new(1, 2, 3).ok());
        let amounts =
            [Amount::Lines(1), Amount::WholeLines(2), Amount::Records(3), Amount::Bytes(4)];
        let mut calls = Vec::from(amounts.map(|amount| Call::Take { amount, view }));
        calls.extend([Call::Position, Call::Seek(5), Call::Collect, Call::Begin, Call::Stage]);
        calls.extend([Call::Check(7), Call::Seal]);
        calls.extend([Call::Write(group.clone()), Call::Wait, Call::Cancel]);
        let read = |share| Call::Read { group: group.clone(), share, view: None };
        calls.extend([Share::Bytes(6), Share::Even].map(read));
        let span = Span { start: 1, end: 2, count: 3, era: Some(4) };
        let answers =
            vec![Answer::Done(span), Answer::Pending, Answer::failed(Errno::NOSPC, "full")];
        let sample = include_bytes!("../tests/fixtures/v1/calls.json");
        assert_eq!(decode::<(Vec<Call>, Vec<Answer>)>(sample).unwrap(), (calls, answers));
        assert_eq!(OPCODE, 0xfee0_50a1);
    }

    #[test]
    fn the_longest_messages_fit() {
        let awkward = "\u{1}".repeat(LEN);
        let answer = Answer::failed(Errno::IO, &awkward);
        assert_eq!(decode::<Answer>(&encode(&answer)).unwrap(), answer);
        let call = Call::Write(Group::new(0, 1).unwrap().named(&awkward[..255]).unwrap());
        assert_eq!(decode::<Call>(&encode(&call)).unwrap(), call);
    }
}
