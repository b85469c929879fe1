//! Carries a report into the manual.
//!
//! The page marks a block with `<!-- cases: NAME NAME -->` and `<!-- end -->`, each on a line of its own.

use std::collections::HashMap;

const START: &str = "<!-- cases: ";
const END: &str = "<!-- end -->";

/// A case's part of a report.
pub fn section(name: &str, text: &str) -> String {
    format!("\n### {name}\n\n{text}\n")
}

/// Renews each block whose cases are all in the report. Also gives the names of those that it left.
pub fn renew(page: &str, report: &str) -> (String, Vec<String>) {
    let sections: HashMap<_, _> =
        report.split("\n### ").filter_map(|section| section.split_once('\n')).collect();
    let mut pieces = page.split(START);
    let (mut renewed, mut left) = (pieces.next().unwrap_or_default().to_owned(), Vec::new());
    for piece in pieces {
        let (names, rest) = piece.split_once(" -->").expect("a block's start is closed");
        let (old, after) = rest.split_once(END).expect("a block has an end");
        let texts: Option<Vec<_>> =
            names.split(' ').map(|name| Some(sections.get(name)?.trim())).collect();
        left.extend(texts.is_none().then(|| names.to_owned()));
        let block = texts.map_or(old.to_owned(), |texts| format!("\n\n{}\n\n", texts.join("\n\n")));
        renewed += &format!("{START}{names} -->{block}{END}{after}");
    }
    (renewed, left)
}
