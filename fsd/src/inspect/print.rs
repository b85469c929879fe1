//! The three forms in which `plait log` prints a record. None holds a whole record in memory.

use std::fmt;
use std::io::{self, Write};

use jiff::tz::TimeZone;
use plaitfs_engine::format::index::{Author, Origin};
use plaitfs_engine::history::{Contents, Extent, Source, Span};
use plaitfs_engine::{Context, RankId, Result};
use serde::Serialize;

use super::time::{Shown, timestamp};

#[derive(Clone, Copy)]
pub enum Style {
    Lines,
    Raw,
    Json,
}

pub struct Printer<W> {
    out: W,
    style: Style,
    terminal: bool,
    zone: TimeZone,
    warned: bool,
}

/// The writer of a record, for people.
pub struct Who<'a>(pub &'a Origin, pub Author);

impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Origin { rank, host }, Author { writer, late, .. }) = self;
        write!(f, "{} rank={:08x} pid={}", host.escape_debug(), rank.0 >> 96, writer.pid)?;
        if let Some(job) = writer.job {
            write!(f, " job={job}")?;
        }
        if let Some(task) = writer.task {
            write!(f, " task={task}")?;
        }
        f.write_str(if *late { " late" } else { "" })
    }
}

/// All of a JSON line but its text.
#[derive(Default, Serialize)]
struct Fields<'a> {
    offset: u64,
    length: u64,
    source: &'static str,
    check: Option<&'static str>,
    time: Option<String>,
    timestamp_ns: Option<i64>,
    epoch: Option<u64>,
    rank: Option<RankId>,
    host: Option<&'a str>,
    pid: Option<u32>,
    job: Option<u32>,
    task: Option<u32>,
    late: bool,
}

fn written<T>(outcome: io::Result<T>) -> Result<T> {
    outcome.context(|| "cannot write to standard output")
}

impl<W: Write> Printer<W> {
    pub fn new(out: W, style: Style, terminal: bool) -> Self {
        Self { out, style, terminal, zone: TimeZone::system(), warned: false }
    }

    pub fn flush(&mut self) -> Result<()> {
        written(self.out.flush())
    }

    pub fn print(&mut self, span: &Span<'_>, contents: &mut Contents<'_>) -> Result<()> {
        let check = match span.source {
            Source::Appended(record) => Some(match record.extent {
                Extent::Whole { crc } if contents.crc(span.bytes())? == crc => "ok",
                Extent::Whole { .. } => "damaged",
                Extent::Part | Extent::Missing => "partial",
            }),
            _ => None,
        };
        match self.style {
            Style::Lines => self.lines(span, check, contents),
            Style::Json => self.json(span, check, contents),
            Style::Raw => {
                if check == Some("damaged") && !std::mem::replace(&mut self.warned, true) {
                    eprintln!(
                        "plait: the record at byte {} is damaged; run plait verify",
                        span.offset
                    );
                }
                contents.read(span.bytes(), |bytes| written(self.text(bytes)))
            }
        }
    }

    fn lines(
        &mut self,
        span: &Span<'_>,
        check: Option<&str>,
        contents: &mut Contents<'_>,
    ) -> Result<()> {
        let mut label = match span.source {
            Source::Appended(record) => {
                format!("{} {}", Shown(record.time, &self.zone), Who(record.origin, record.author))
            }
            Source::Overwritten => "(overwritten)".into(),
            Source::Foreign => "(not appended by plaitfs)".into(),
            Source::Unindexed => "(index damaged)".into(),
        };
        label.extend(
            check.filter(|check| *check != "ok").into_iter().flat_map(|check| [" ", check]),
        );
        label += " | ";
        let mut at_start = true;
        contents.read(span.bytes(), |bytes| {
            for line in bytes.split_inclusive(|byte| *byte == b'\n') {
                if at_start {
                    written(self.out.write_all(label.as_bytes()))?;
                }
                written(self.text(line))?;
                at_start = line.ends_with(b"\n");
            }
            Ok(())
        })?;
        if at_start { Ok(()) } else { written(self.out.write_all(b"\n")) }
    }

    fn json(
        &mut self,
        span: &Span<'_>,
        check: Option<&'static str>,
        contents: &mut Contents<'_>,
    ) -> Result<()> {
        let place = Fields { offset: span.offset, length: span.len, check, ..Fields::default() };
        let fields = match span.source {
            Source::Appended(record) => Fields {
                source: "append",
                time: Some(format!("{:.9}", timestamp(record.time))),
                timestamp_ns: Some(record.time),
                epoch: Some(record.epoch.0),
                rank: Some(record.origin.rank),
                host: Some(&record.origin.host),
                pid: Some(record.author.writer.pid),
                job: record.author.writer.job,
                task: record.author.writer.task,
                late: record.author.late,
                ..place
            },
            Source::Overwritten => Fields { source: "overwrite", ..place },
            Source::Foreign => Fields { source: "other", ..place },
            Source::Unindexed => Fields { source: "unknown", ..place },
        };
        // The object is left open, so that its text can follow in pieces.
        let object = serde_json::to_string(&fields).expect("the fields are plain");
        written(self.json_text(&object[..object.len() - 1]))?;
        written(self.out.write_all(b",\"text\":\""))?;
        contents.read(span.bytes(), |bytes| {
            let quoted =
                serde_json::to_string(&String::from_utf8_lossy(bytes)).expect("it is text");
            written(self.json_text(&quoted[1..quoted.len() - 1]))
        })?;
        written(self.out.write_all(b"\"}\n"))
    }

    fn text(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !self.terminal {
            return self.out.write_all(bytes);
        }
        self.escaped(&String::from_utf8_lossy(bytes), |control| {
            control.escape_default().to_string()
        })
    }

    /// JSON allows DEL and the C1 controls in strings, and terminals obey those.
    fn json_text(&mut self, json: &str) -> io::Result<()> {
        if !self.terminal {
            return self.out.write_all(json.as_bytes());
        }
        self.escaped(json, |control| format!("\\u{:04x}", u32::from(control)))
    }

    fn escaped(&mut self, text: &str, escape: fn(char) -> String) -> io::Result<()> {
        text.chars().try_for_each(|letter| {
            if letter.is_control() && !matches!(letter, '\n' | '\t') {
                self.out.write_all(escape(letter).as_bytes())
            } else {
                self.out.write_all(letter.encode_utf8(&mut [0; 4]).as_bytes())
            }
        })
    }
}
