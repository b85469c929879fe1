//! The bytes of BP3's variables and attributes, and of the property sets that its indices repeat.
//!
//! Integers are little-endian, and nothing is padded.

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
pub mod tag {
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
pub fn property_set(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> u8) {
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
    pub fn put_dimensions(&self, out: &mut Vec<u8>) {
        out.u8(tag::DIMENSIONS).u8(1).u16(24).u64(self.count).u64(self.shape).u64(self.start);
    }

    /// Returns the number of items. Python's reader takes the bounds of bytes for text, and fails.
    pub fn put_bounds(&self, id: usize, out: &mut Vec<u8>) -> u8 {
        if id == PAYLOAD {
            return 0;
        }
        for (tag, bound) in [(tag::MINIMUM, self.bounds.0), (tag::MAXIMUM, self.bounds.1)] {
            out.u8(tag).bytes(&bound.to_le_bytes()[..VARIABLES[id].width]);
        }
        2
    }

    pub fn elements_len(&self, id: usize) -> u64 {
        self.count * VARIABLES[id].width as u64
    }

    /// The variable record, up to its elements.
    pub fn header(&self, id: usize) -> Vec<u8> {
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

    pub fn record(&self, id: usize) -> Vec<u8> {
        let mut out = Vec::new();
        out.u32(0).u32(id as u32).str(&self.name).str("").u8(b'n').u8(STRING);
        out.u32(self.value.len() as u32).bytes(self.value.as_bytes());
        let len = out.len() as u32;
        out[..4].copy_from_slice(&len.to_le_bytes());
        out
    }
}
