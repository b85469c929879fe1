//! One-line refusals, and the suggestion that goes with a misspelt word.

use std::fmt;

/// A refused setting: where it was given, and what is wrong with it. Prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Error(one_line(&format!("{place}: {problem}")))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Escapes control characters, so that a user's text cannot end a message or a comment early.
pub(crate) fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

/// The valid key that is most like `typed`. A key in the wrong table is matched by its last part.
pub(crate) fn nearest<'a>(typed: &str, valid: impl Iterator<Item = &'a str>) -> &'a str {
    fn leaf(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or(key)
    }
    let typed: String = typed.to_lowercase().chars().take(64).collect();
    let likeness = |key: &str| {
        strsim::normalized_damerau_levenshtein(&typed, key)
            + 2.0
                * strsim::normalized_damerau_levenshtein(leaf(&typed), leaf(key))
                    .max(strsim::normalized_damerau_levenshtein(leaf(&typed), key))
    };
    valid.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}
