//! A process group is one writer's data for one step: a header, a record for each variable with its
//! elements, and attribute records.

use super::indices::Indices;
use super::layout::{Attribute, Block, GROUP_NAME, Put, property_set, tag};
use super::sink::Sink;
use crate::Result;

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
