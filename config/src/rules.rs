//! The `[[files]]` rules: what a record is, for each file.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::Source;

/// What is never split.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Records {
    /// One `write` or `writev`.
    #[default]
    Writes,
    /// The whole lines in a write.
    Lines,
    /// All that was written from open to close.
    Close,
    /// As `Writes`, until a descriptor is seen to flush buffers of text. Then as `Lines`.
    Auto,
}

/// Whether sequential writes without `O_APPEND` are appends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pointer {
    /// They are positional, as in POSIX.
    #[default]
    Private,
    /// They are appends.
    Shared,
    /// They are appends if they are text, and the file was neither created exclusively nor truncated.
    Auto,
}

/// What `stat` counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Size {
    /// Every rank's records.
    #[default]
    Exact,
    /// Only those that are merged, or are this rank's.
    Lazy,
}

/// How one file is appended to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    pub records: Records,
    pub pointer: Pointer,
}

/// The configured rules, in order. The built-in rules follow them.
#[derive(Clone, Debug, Default)]
pub struct FileRules(pub(crate) Vec<Configured>);

#[derive(Clone, Debug)]
pub(crate) struct Configured {
    pub pattern: Pattern,
    pub records: Option<Records>,
    pub pointer: Option<Pointer>,
    pub size: Size,
    pub collective_read: bool,
    pub write_once: bool,
    pub source: Source,
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub text: String,
    whole_path: bool,
    // Unlike a lone matcher, a set compiles no regular expression for a pattern such as `*.dat`.
    glob: GlobSet,
}

impl Records {
    pub(crate) const ALL: [Records; 4] =
        [Records::Writes, Records::Lines, Records::Close, Records::Auto];

    /// The word used in the configuration.
    pub fn name(self) -> &'static str {
        match self {
            Records::Writes => "writes",
            Records::Lines => "lines",
            Records::Close => "close",
            Records::Auto => "auto",
        }
    }
}

impl Rule {
    fn built_in(path: &Path) -> Rule {
        let (records, pointer) = match path.extension().and_then(|extension| extension.to_str()) {
            Some("log" | "out" | "err") => (Records::Lines, Pointer::Auto),
            Some("txt" | "csv" | "tsv" | "jsonl" | "ndjson") => (Records::Lines, Pointer::Private),
            Some("gz" | "bz2" | "xz" | "zst") => (Records::Close, Pointer::Private),
            _ => (Records::Auto, Pointer::Private),
        };
        Rule { records, pointer }
    }
}

impl Pointer {
    pub(crate) const ALL: [Pointer; 3] = [Pointer::Private, Pointer::Shared, Pointer::Auto];

    /// The word used in the configuration.
    pub fn name(self) -> &'static str {
        match self {
            Pointer::Private => "private",
            Pointer::Shared => "shared",
            Pointer::Auto => "auto",
        }
    }
}

/// The rule, as a line of TOML, that gives files of this name a shared pointer.
pub fn shared_rule(name: &str) -> String {
    let pattern = toml::Value::from(globset::escape(name));
    format!("files = [{{ match = {pattern}, pointer = \"shared\" }}]")
}

impl Size {
    pub(crate) const ALL: [Size; 2] = [Size::Exact, Size::Lazy];

    /// The word used in the configuration.
    pub fn name(self) -> &'static str {
        match self {
            Size::Exact => "exact",
            Size::Lazy => "lazy",
        }
    }
}

impl FileRules {
    /// The rule for a file, named by its path from the top of the backing.
    pub fn rule(&self, path_in_backing: &Path) -> Rule {
        let (first, built_in) =
            (self.first_match(path_in_backing), Rule::built_in(path_in_backing));
        Rule {
            records: first.and_then(|rule| rule.records).unwrap_or(built_in.records),
            pointer: first.and_then(|rule| rule.pointer).unwrap_or(built_in.pointer),
        }
    }

    pub fn size(&self, path_in_backing: &Path) -> Size {
        self.first_match(path_in_backing).map(|rule| rule.size).unwrap_or_default()
    }

    /// Whether ranks that read the file should share the work of reading it from the backing.
    pub fn collective_read(&self, path_in_backing: &Path) -> bool {
        self.first_match(path_in_backing).is_some_and(|rule| rule.collective_read)
    }

    /// Whether large records go to the file without being staged.
    pub fn write_once(&self, path_in_backing: &Path) -> bool {
        self.first_match(path_in_backing).is_some_and(|rule| rule.write_once)
    }

    fn first_match(&self, path: &Path) -> Option<&Configured> {
        let path = path.strip_prefix("/").unwrap_or(path);
        self.0.iter().find(|rule| rule.pattern.matches(path))
    }
}

impl Pattern {
    pub fn new(text: &str) -> Result<Pattern, String> {
        if text.ends_with('/') {
            return Err(format!("{text:?} matches no file; write \"{text}**\" for all below it"));
        }
        let whole_path = text.contains('/');
        let relative = text.strip_prefix("./").or(text.strip_prefix('/')).unwrap_or(text);
        let glob = GlobBuilder::new(relative)
            .literal_separator(whole_path)
            .build()
            .and_then(|glob| GlobSetBuilder::new().add(glob).build())
            .map_err(|error| format!("{text:?} is not a pattern: {}", error.kind()))?;
        Ok(Pattern { text: text.into(), whole_path, glob })
    }

    fn matches(&self, path: &Path) -> bool {
        if self.whole_path {
            self.glob.is_match(path)
        } else {
            path.file_name().is_some_and(|name| self.glob.is_match(name))
        }
    }
}
