//! The end of a BP3 file: the indices of groups, variables and attributes, and the footer.
//!
//! The first two grow with the number of blocks, so they wait in unnamed files.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use rustix::io::Errno;

use super::layout::{GROUP_NAME, Put, STRING, VARIABLES};
use crate::{Error, Result};

pub const FOOTER_LEN: u64 = 56;

/// The start of the footer. Readers accept any text.
pub const LABEL: &[u8; 24] = b"ADIOS-BP v2 plaitfs\0\0\0\0\0";

/// The release of ADIOS2 whose layout this is, 2.12.1, with each number added to `0`.
const WRITER_VERSION: &[u8; 4] = b"2<1\0";

/// A variable's entry states its size in 32 bits, and has a short header.
const MAX_SETS_LEN: u64 = u32::MAX as u64 - 1024;

pub struct Indices {
    groups: Spool,
    variables: Vec<Spool>,
    attributes: Vec<u8>,
    attribute_count: u32,
}

struct Spool {
    file: BufWriter<File>,
    count: u64,
    len: u64,
}

impl Spool {
    fn new(dir: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(128 << 10, tempfile::tempfile_in(dir)?);
        Ok(Self { file, count: 0, len: 0 })
    }

    fn add(&mut self, item: &[u8]) -> Result<()> {
        self.count += 1;
        self.len += item.len() as u64;
        Ok(self.file.write_all(item)?)
    }

    fn copy_to(self, mut out: &File) -> Result<()> {
        let mut file = self.file.into_inner().map_err(io::Error::from)?;
        file.rewind()?;
        io::copy(&mut file, &mut out)?;
        Ok(())
    }
}

/// What comes before the sets of a variable or attribute.
fn entry_header(id: u32, name: &str, type_code: u8, sets: u64, sets_len: u64) -> Vec<u8> {
    let mut fields = Vec::new();
    fields.u32(id).str("").str(name).str("").u8(type_code).u64(sets);
    [&((fields.len() as u64 + sets_len) as u32).to_le_bytes()[..], &fields].concat()
}

impl Indices {
    pub fn new(dir: &Path) -> Result<Self> {
        let variables = VARIABLES.iter().map(|_| Spool::new(dir)).collect::<Result<_>>()?;
        Ok(Self { groups: Spool::new(dir)?, variables, attributes: Vec::new(), attribute_count: 0 })
    }

    pub fn add_group(&mut self, rank: u32, step: u32, offset: u64) -> Result<()> {
        let mut fields = Vec::with_capacity(48);
        fields.str(GROUP_NAME).u8(b'n').u32(rank).str(&step.to_string()).u32(step).u64(offset);
        self.groups.add(&[&(fields.len() as u16).to_le_bytes()[..], &fields].concat())
    }

    /// Blocks must come in the order of their steps.
    pub fn add_block(&mut self, id: usize, set: &[u8]) -> Result<()> {
        if self.variables[id].len > MAX_SETS_LEN {
            let message = "BP3 holds only about 54 million blocks; export without --steps";
            return Err(Error::new(Errno::FBIG, message));
        }
        self.variables[id].add(set)
    }

    pub fn add_attribute(&mut self, name: &str, set: &[u8]) {
        let header = entry_header(self.attribute_count, name, STRING, 1, set.len() as u64);
        self.attributes.bytes(&header).bytes(set);
        self.attribute_count += 1;
    }

    /// Writes everything from offset `at` on. `apart` says that the data is in subfiles.
    pub fn finish(self, mut out: &File, at: u64, apart: bool) -> Result<()> {
        out.seek(SeekFrom::Start(at))?;
        out.write_all(Vec::new().u64(self.groups.count).u64(self.groups.len))?;
        self.groups.copy_to(out)?;

        let variables_at = out.stream_position()?;
        let entries: Vec<_> = (self.variables.into_iter().zip(&VARIABLES).zip(0..))
            .filter(|((sets, _), _)| sets.count > 0)
            .map(|((sets, variable), id)| {
                (entry_header(id, variable.name, variable.type_code, sets.count, sets.len), sets)
            })
            .collect();
        let len = entries.iter().map(|(header, sets)| header.len() as u64 + sets.len).sum();
        out.write_all(Vec::new().u32(entries.len() as u32).u64(len))?;
        for (header, sets) in entries {
            out.write_all(&header)?;
            sets.copy_to(out)?;
        }

        let attributes_at = out.stream_position()?;
        let mut end = Vec::new();
        end.u32(self.attribute_count).u64(self.attributes.len() as u64).bytes(&self.attributes);
        end.bytes(LABEL).bytes(WRITER_VERSION).u64(at).u64(variables_at).u64(attributes_at);
        let (little_endian, subfiles, version) = (0, if apart { 3 } else { 0 }, 3);
        end.u8(little_endian).u8(0).u8(subfiles).u8(version);
        Ok(out.write_all(&end)?)
    }
}
