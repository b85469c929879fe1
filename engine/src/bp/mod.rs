//! Exports a main file and its index as an ADIOS BP3 file. `docs/outputs.md` describes the result.

mod group;
mod indices;
mod layout;
mod output;
mod rows;
mod sink;
mod steps;
mod whole;

use std::path::Path;

use rustix::io::Errno;

use crate::history::History;
use crate::{Context, Error, Result};
use indices::Indices;
use output::Output;
use rows::Census;

/// Readers keep every data file open, and commonly have 1,024 descriptors.
pub const MAX_SUBFILES: u32 = 512;

/// The rank and task of bytes that have none.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default)]
pub struct Arrangement {
    /// A step for each epoch and a block for each rank, instead of one step of whole arrays.
    pub steps: bool,
    /// How many data files to write beside the one with the indices.
    pub subfiles: Option<u32>,
}

/// Writes `out`, which appears only when it is complete. `progress` is told of each further stretch of
/// the main file that has been exported.
pub fn export(
    history: &History,
    out: &Path,
    arrangement: Arrangement,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<()> {
    let exported = (|| {
        if arrangement.subfiles.is_some_and(|count| !(1..=MAX_SUBFILES).contains(&count)) {
            return Err(Error::new(Errno::INVAL, format!("ask for 1 to {MAX_SUBFILES} subfiles")));
        }
        let output = Output::create(out, arrangement.subfiles, history.main_file())?;
        let data = output.data_files();
        let census = Census::take(history, data.len())?;
        let mut indices = Indices::new(output.dir())?;
        let attributes = census.attributes(history);
        let write = if arrangement.steps && census.len > 0 { steps::write } else { whole::write };
        let end = write(history, &census, &attributes, &data, &mut indices, progress)?;
        let apart = arrangement.subfiles.is_some();
        indices.finish(output.index_file(), if apart { 0 } else { end }, apart)?;
        history.ensure_unedited()?;
        output.publish()
    })();
    exported.context(|| format!("cannot export to {out:?}"))
}
