//! The bytes of BP3's process groups, and of the property sets that its indices repeat.
//!
//! Integers are little-endian, and nothing is padded. A process group is one writer's data for one
//! step: a header, a record for each variable with its elements, and attribute records.

use super::indices::Indices;
use super::sink::Sink;
use crate::Result;

pub const GROUP_NAME: &str = "plaitfs";
pub const STRING: u8 = 9;

pub struct Variable {
    pub name: &'static str,
    pub type_code: u8,
    pub width: usize,
}

/// A variable's id is its position. All but the payload have an element for each row.
pub const VARIABLES: [Variable; 7] = [
    Variable { name: "rank", type_code: 52, width: 4 },
    Variable { name: "task", type_code: 52, width: 4 },
    Variable { name: "epoch", type_code: 54, width: 8 },
    Variable { name: "timestamp_ns", type_code: 4, width: 8 },
    Variable { name: "offset", type_code: 54, width: 8 },
    Variable { name: "length", type_code: 54, width: 8 },
    Variable { name: "payload", type_code: 50, width: 1 },
];
pub const PAYLOAD: usize = 6;

/// The tags of a property set's items.
mod tag {
    pub const VALUE: u8 = 0;
    pub const MINIMUM: u8 = 1;
    pub const MAXIMUM: u8 = 2;
    pub const RECORD_OFFSET: u8 = 3;
    pub const DIMENSIONS: u8 = 4;
    pub const PAYLOAD_OFFSET: u8 = 6;
    pub const SUBFILE: u8 = 7;
    pub const STEP: u8 = 8;
}

/// Appends fields to a buffer.
pub trait Put {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self;

    fn u8(&mut self, value: u8) -> &mut Self {
        self.bytes(&[value])
    }

    fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn str(&mut self, text: &str) -> &mut Self {
        self.u16(text.len() as u16).bytes(text.as_bytes())
    }
}

impl Put for Vec<u8> {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }
}

/// Appends a property set: the number of items that `fill` says it wrote, their size, and the items.
fn property_set(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> u8) {
    let start = out.len();
    out.u8(0).u32(0);
    out[start] = fill(out);
    let size = (out.len() - start - 5) as u32;
    out[start + 1..start + 5].copy_from_slice(&size.to_le_bytes());
}

/// One group's part of a one-dimensional array. A local array has zero for its shape and start.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub count: u64,
    pub shape: u64,
    pub start: u64,
    /// The least and greatest elements, of which the low bytes are stored.
    pub bounds: (i64, i64),
}

impl Block {
    fn put_dimensions(&self, out: &mut Vec<u8>) {
        out.u8(tag::DIMENSIONS).u8(1).u16(24).u64(self.count).u64(self.shape).u64(self.start);
    }

    /// Returns the number of items. Python's reader takes the bounds of bytes for text, and fails.
    fn put_bounds(&self, id: usize, out: &mut Vec<u8>) -> u8 {
        if id == PAYLOAD {
            return 0;
        }
        for (tag, bound) in [(tag::MINIMUM, self.bounds.0), (tag::MAXIMUM, self.bounds.1)] {
            out.u8(tag).bytes(&bound.to_le_bytes()[..VARIABLES[id].width]);
        }
        2
    }

    fn elements_len(&self, id: usize) -> u64 {
        self.count * VARIABLES[id].width as u64
    }

    /// The variable record, up to its elements.
    fn header(&self, id: usize) -> Vec<u8> {
        let Variable { name, type_code, .. } = VARIABLES[id];
        let mut out = Vec::with_capacity(128);
        out.u64(0).u32(id as u32).str(name).str("").u8(type_code).u8(b'n').u8(1).u16(27);
        if self.shape == 0 {
            out.u8(b'n').u64(self.count).bytes(&[0; 18]);
        } else {
            out.u8(b'n').u64(self.count).u8(b'n').u64(self.shape).u8(b'n').u64(self.start);
        }
        property_set(&mut out, |out| {
            self.put_dimensions(out);
            1 + self.put_bounds(id, out)
        });
        let len = out.len() as u64 + self.elements_len(id);
        out[..8].copy_from_slice(&len.to_le_bytes());
        out
    }
}

pub struct Attribute {
    pub name: String,
    pub value: String,
}

impl Attribute {
    pub fn new(name: impl Into<String>, value: &str) -> Self {
        let value = value[..value.floor_char_boundary(u16::MAX.into())].into();
        Self { name: name.into(), value }
    }

    fn record(&self, id: usize) -> Vec<u8> {
        let mut out = Vec::new();
        out.u32(0).u32(id as u32).str(&self.name).str("").u8(b'n').u8(STRING);
        out.u32(self.value.len() as u32).bytes(self.value.as_bytes());
        let len = out.len() as u32;
        out[..4].copy_from_slice(&len.to_le_bytes());
        out
    }
}

pub struct Group<'a> {
    /// Steps count from 1, with no gaps.
    pub step: u32,
    pub rank: u32,
    pub subfile: u32,
    /// One for each variable, or none. Readers take an empty block for a scalar.
    pub blocks: &'a [Block],
    pub attributes: &'a [Attribute],
}

impl Group<'_> {
    fn header(&self, variables_len: u64, attributes_len: u64) -> Vec<u8> {
        const POSIX_TRANSPORT: [u8; 6] = [1, 3, 0, 2, 0, 0];
        let mut out = Vec::with_capacity(64);
        out.u64(0).u8(b'n').str(GROUP_NAME).u32(0).str(&self.step.to_string()).u32(self.step);
        out.bytes(&POSIX_TRANSPORT).u32(self.blocks.len() as u32);
        // ADIOS2 stores this length four short, and that of the attributes eight long.
        out.u64(variables_len.saturating_sub(4));
        let len = out.len() as u64 - 8 + variables_len + 12 + attributes_len;
        out[..8].copy_from_slice(&len.to_le_bytes());
        out
    }

    /// Where each variable's elements go, in a group at the start of its file. Bounds do not affect it.
    pub fn element_offsets(&self) -> Vec<u64> {
        let mut end = self.header(0, 0).len() as u64;
        let place = |(id, block): (usize, &Block)| {
            let start = end + block.header(id).len() as u64;
            end = start + block.elements_len(id);
            start
        };
        self.blocks.iter().enumerate().map(place).collect()
    }

    /// Writes the group, and enters it in the indices. `elements` is given a variable's id and the
    /// length of its elements, and must take the sink past them.
    pub fn write(
        &self,
        sink: &mut Sink<'_>,
        indices: &mut Indices,
        mut elements: impl FnMut(usize, u64, &mut Sink<'_>) -> Result<()>,
    ) -> Result<()> {
        let blocks = || self.blocks.iter().enumerate();
        let headers: Vec<_> = blocks().map(|(id, block)| block.header(id)).collect();
        let variables_len =
            blocks().map(|(id, block)| headers[id].len() as u64 + block.elements_len(id)).sum();
        let records: Vec<_> = self
            .attributes
            .iter()
            .enumerate()
            .map(|(id, attribute)| attribute.record(id))
            .collect();
        let attributes_len = records.iter().map(|record| record.len() as u64).sum();

        indices.add_group(self.rank, self.step, sink.offset())?;
        sink.put(&self.header(variables_len, attributes_len))?;
        let mut set = Vec::with_capacity(128);
        for (id, block) in blocks() {
            let at = sink.offset();
            sink.put(&headers[id])?;
            self.index_set(&mut set, at, sink.offset(), |out| {
                let bounds = block.put_bounds(id, out);
                block.put_dimensions(out);
                bounds + 1
            });
            indices.add_block(id, &set)?;
            elements(id, block.elements_len(id), sink)?;
        }
        sink.put(&(records.len() as u32).to_le_bytes())?;
        sink.put(&if records.is_empty() { 0 } else { attributes_len + 8 }.to_le_bytes())?;
        for (Attribute { name, value }, record) in self.attributes.iter().zip(records) {
            let at = sink.offset();
            sink.put(&record)?;
            self.index_set(&mut set, at, sink.offset() - value.len() as u64 - 4, |out| {
                Block { count: 1, ..Block::default() }.put_dimensions(out);
                out.u8(tag::VALUE).str(value);
                2
            });
            indices.add_attribute(name, &set);
        }
        Ok(())
    }

    /// Makes `out` the property set by which an index finds a record of this group.
    fn index_set(
        &self,
        out: &mut Vec<u8>,
        record: u64,
        payload: u64,
        describe: impl FnOnce(&mut Vec<u8>) -> u8,
    ) {
        out.clear();
        property_set(out, |out| {
            out.u8(tag::STEP).u32(self.step).u8(tag::SUBFILE).u32(self.subfile);
            let items = describe(out);
            out.u8(tag::RECORD_OFFSET).u64(record).u8(tag::PAYLOAD_OFFSET).u64(payload);
            items + 4
        });
    }
}
