//! `plait verify`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use jiff::tz::TimeZone;
use plaitfs_engine::history::{Fault, Finding, History, Verdict};
use plaitfs_engine::{Context, Result};

use super::print::Who;
use super::time::Shown;
use crate::locate::main_file;

#[derive(clap::Args)]
pub struct Verify {
    /// A file on a mount, or in the backing
    file: PathBuf,
}

impl Verify {
    pub fn run(self) -> Result<ExitCode> {
        let main = main_file(&self.file)?;
        let history = History::open(main.backing, &main.path, None)?;
        let bar = super::progress_bar(history.len());
        let verdict = history.verify(&|bytes| bar.inc(bytes))?;
        drop(bar);
        match self.report(&history, &verdict) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            reported => reported.context(|| "cannot write to standard output")?,
        }
        Ok(if verdict.is_sound() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn report(&self, history: &History, verdict: &Verdict) -> io::Result<()> {
        let (mut out, file) = (BufWriter::new(io::stdout().lock()), &self.file);
        let zone = TimeZone::system();
        if verdict.lacks_index {
            let cause = "plaitfs has not appended to it, or its index is lost";
            writeln!(out, "{file:?} has no index to check it against: {cause}")?;
            return out.flush();
        }
        for Finding { bytes, fault, writer } in &verdict.findings {
            let what = match fault {
                Fault::Changed => "are damaged",
                Fault::Missing => "are missing from the end of the file",
                Fault::Unindexed => "cannot be checked, because their part of the index is damaged",
            };
            write!(out, "bytes {}-{} {what}", bytes.start, bytes.end - 1)?;
            if let Some(writer) = writer {
                let (who, time) = (Who(&writer.origin, writer.author), Shown(writer.time, &zone));
                write!(out, ": written by {who} at {time}")?;
            }
            writeln!(out)?;
        }
        if verdict.unlisted > 0 {
            writeln!(out, "{} more ranges are not listed", verdict.unlisted)?;
        }
        if let Some(damage) = verdict.index_damage {
            writeln!(out, "the index is damaged, first at its byte {damage}")?;
        }
        let unchecked = [
            (verdict.foreign_bytes, "were not appended by plaitfs"),
            (verdict.edited_bytes, "are in records that were since overwritten or cut"),
        ];
        for (bytes, why) in unchecked.into_iter().filter(|(bytes, _)| *bytes > 0) {
            writeln!(out, "{bytes} bytes {why}, and have no checksum")?;
        }
        let Verdict { sound_records, damaged_records, .. } = verdict;
        let (word, len) = (if verdict.is_sound() { "ok" } else { "DAMAGED" }, history.len());
        writeln!(
            out,
            "{file:?}: {word}: {len} bytes, {sound_records} sound records, {damaged_records} damaged"
        )?;
        out.flush()
    }
}
