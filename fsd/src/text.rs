//! Figures and tables as people read them, and JSON as programs do.

use std::time::Duration;

use bytesize::ByteSize;
use plaitfs_engine::Result;
use serde::Serialize;

pub fn to_json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(std::io::Error::from)? + "\n")
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub fn time(nanos: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanos))
}

/// Lines up columns. Control characters in users' text are escaped.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let escaped = |cell: String| {
        cell.chars()
            .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
            .collect()
    };
    let rows: Vec<Vec<String>> =
        rows.into_iter().map(|row| row.into_iter().map(escaped).collect()).collect();
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<usize> = (0..columns).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let padded = row
            .iter()
            .zip(&widths)
            .fold(String::new(), |line, (cell, width)| line + &format!("{cell:width$}  "));
        padded.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn titled(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    table([titles.iter().map(|title| title.to_string()).collect()].into_iter().chain(rows))
}
