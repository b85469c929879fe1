//! The byte layout of a journal segment.
//!
//! Every entry proves itself by its checksums, so recovery needs no tail pointer and recycling erases
//! nothing. An entry changes in place twice: it is *sealed* when it gets its place in the stream, and
//! *spent* when it is merged.

use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::Stamp;
use crate::format::{VERSION, Writer};

/// The magic number, the version and two bytes of feature bits.
pub const SEGMENT_HEADER: [u8; 8] =
    [b'P', b'L', b'J', b'S', VERSION as u8, (VERSION >> 8) as u8, LANES, 0];
/// The feature bit for batches, and for lanes beside the segments.
const LANES: u8 = 1;
/// The feature bit of a segment that has had a [`Kind::Stub`], and the byte that has the bits.
pub const SPILLS: u8 = 2;
/// The feature bit of a segment that has had an entry with a job.
pub const JOBS: u8 = 4;
pub const FEATURES: usize = 6;
pub const HEADER_LEN: usize = size_of::<Header>();
pub const ALIGN: usize = 8;

pub const NO_TASK: u32 = u32::MAX;
/// Set in an entry's kind if the upper half of its part number is a job.
const HAS_JOB: u8 = 0x80;
const FIRST: u8 = 1;
const LAST: u8 = 2;
const CHECKED: std::ops::Range<usize> = 4..41;
const SEALED: std::ops::Range<usize> = 41..58;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Says which file a stream belongs to. One comes before the stream's first part in each segment.
    Stream = 1,
    /// A record, or part of one.
    Part = 2,
    /// Part of a `write` call of which the kernel will almost certainly deliver more.
    Piece = 3,
    /// Several whole records.
    Batch = 4,
    /// Stands for the first parts of a record, which have been spilled to the backing.
    Stub = 5,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    check: U32,
    len: U32,
    crc: U32,
    serial: U64,
    pid: U32,
    task: U32,
    draft: U32,
    part: U64,
    kind: u8,
    position: U64,
    stamp: I64,
    bounds: u8,
    seal_check: U32,
    spent: u8,
    unused: u8,
}

/// A part's place in its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal {
    pub position: u64,
    pub stamp: Stamp,
    /// Whether the part begins its record, and whether it ends it.
    pub first: bool,
    pub last: bool,
}

/// Whether a segment is of a later version, or has a feature that this one lacks.
pub fn is_too_new(segment: &[u8]) -> bool {
    let Some(mut header) = segment.first_chunk::<8>().copied() else { return false };
    header[FEATURES] = (header[FEATURES] | LANES) & !(SPILLS | JOBS);
    header[..4] == SEGMENT_HEADER[..4] && segment.len() > HEADER_LEN && header != SEGMENT_HEADER
}

/// The room that an entry takes.
pub fn footprint(payload: usize) -> usize {
    HEADER_LEN + payload.next_multiple_of(ALIGN)
}

impl Header {
    pub fn new(kind: Kind, serial: u64, writer: Writer, payload: &[u8]) -> Self {
        Self {
            len: (payload.len() as u32).into(),
            crc: crc32fast::hash(payload).into(),
            serial: serial.into(),
            pid: writer.pid.into(),
            task: writer.task.unwrap_or(NO_TASK).into(),
            part: (u64::from(writer.job.unwrap_or(0)) << 32).into(),
            kind: kind as u8 | if writer.job.is_some() { HAS_JOB } else { 0 },
            ..Self::new_zeroed()
        }
    }

    /// Makes this part number `part` of a draft: bytes that are held until their record is complete.
    pub fn in_draft(self, draft: u32, part: u64) -> Self {
        Self { draft: draft.into(), ..self.numbered(part) }
    }

    /// Says that the records of a batch are the first `span` bytes of its payload.
    pub fn spanning(self, span: usize) -> Self {
        self.numbered(span as u64)
    }

    /// A number too large to share its field takes the job's place.
    fn numbered(self, part: u64) -> Self {
        match self.writer().job.filter(|_| part >> 32 == 0) {
            Some(job) => Self { part: (u64::from(job) << 32 | part).into(), ..self },
            None => Self { part: part.into(), kind: self.kind & !HAS_JOB, ..self },
        }
    }

    fn part(&self) -> u64 {
        if self.has_job() { (self.part.get() as u32).into() } else { self.part.get() }
    }

    fn is(&self, kind: Kind) -> bool {
        self.kind & !HAS_JOB == kind as u8
    }

    pub fn has_job(&self) -> bool {
        self.kind & HAS_JOB != 0
    }

    /// Binds the header to its offset, so that a payload holding a copy of a journal is not taken for one.
    pub fn placed_at(self, offset: usize) -> Self {
        Self { check: self.expected_check(offset).into(), ..self }
    }

    /// The header at `offset`, if a sound one is there and its payload lies within the segment.
    pub fn parse(segment: &[u8], offset: usize) -> Option<(Kind, &Self)> {
        let (header, rest) = Self::ref_from_prefix(segment.get(offset..)?).ok()?;
        let kind = [Kind::Stream, Kind::Part, Kind::Piece, Kind::Batch, Kind::Stub]
            .into_iter()
            .find(|kind| header.is(*kind))?;
        (header.len() <= rest.len() && header.check == header.expected_check(offset))
            .then_some((kind, header))
    }

    fn expected_check(&self, offset: usize) -> u32 {
        crc32fast::hash(&self.as_bytes()[CHECKED]) ^ offset as u32
    }

    pub fn set_seal(&mut self, seal: Seal) {
        self.position = seal.position.into();
        self.stamp = seal.stamp.0.into();
        self.bounds = if seal.first { FIRST } else { 0 } | if seal.last { LAST } else { 0 };
        self.seal_check = crc32fast::hash(&self.as_bytes()[SEALED]).into();
    }

    pub fn is_sealed(&self) -> bool {
        self.seal_check == crc32fast::hash(&self.as_bytes()[SEALED])
    }

    /// Meaningful once the entry is sealed.
    pub fn seal(&self) -> Seal {
        Seal {
            position: self.position.get(),
            stamp: Stamp(self.stamp.get()),
            first: self.bounds & FIRST != 0,
            last: self.bounds & LAST != 0,
        }
    }

    /// Any other value, which damage may leave, counts as not spent: marks make a replay harmless.
    const SPENT: u8 = 0xa5;

    pub fn spend(&mut self) {
        self.spent = Self::SPENT;
    }

    pub fn is_spent(&self) -> bool {
        self.spent == Self::SPENT
    }

    pub fn len(&self) -> usize {
        self.len.get() as usize
    }

    pub fn is_stub(&self) -> bool {
        self.is(Kind::Stub)
    }

    /// How many of the stream's bytes the entry has, unless it is a stub.
    pub fn span(&self) -> usize {
        if self.is(Kind::Batch) { self.part() as usize } else { self.len() }
    }

    pub fn crc(&self) -> u32 {
        self.crc.get()
    }

    pub fn serial(&self) -> u64 {
        self.serial.get()
    }

    /// The draft's number, or zero for a whole record, and the part's number in it.
    pub fn draft(&self) -> (u32, u64) {
        (self.draft.get(), self.part())
    }

    pub fn writer(&self) -> Writer {
        let task = Some(self.task.get()).filter(|task| *task != NO_TASK);
        let job = self.has_job().then(|| (self.part.get() >> 32) as u32);
        Writer { pid: self.pid.get(), task, job }
    }
}

#[test]
fn a_job_shares_its_field_with_a_span_or_any_part_number() {
    let writer = Writer { pid: 1, task: None, job: Some(u32::MAX) };
    let batch = Header::new(Kind::Batch, 0, writer, b"payload").spanning(5);
    assert_eq!((batch.span(), batch.writer()), (5, writer));
    for (part, job) in [(u32::MAX.into(), writer.job), (1 << 32, None)] {
        let header = Header::new(Kind::Stub, 0, writer, b"").in_draft(3, part);
        assert_eq!((header.draft(), header.writer().job, header.is_stub()), ((3, part), job, true));
    }
}
