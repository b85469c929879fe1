//! Reads a TOML file into values that remember their lines.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::nearest;
use crate::keys::KEYS;
use crate::rules::{Configured, Pattern};
use crate::value::Value;
use crate::{Error, FileRules, Pointer, Records, Size, Source};

const MAX_BYTES: u64 = 1 << 20;
const MAX_RULES: usize = 1024;
const RULE_KEYS: [&str; 6] = [
    "files.match",
    "files.records",
    "files.pointer",
    "files.size",
    "files.collective_read",
    "files.write_once",
];

/// What a file says. Its keys are known ones; their values are still to be validated.
#[derive(Default)]
pub(crate) struct Contents {
    pub values: Vec<(&'static str, Value, Source)>,
    pub rules: FileRules,
}

pub(crate) fn read(path: &Path) -> Result<Contents, Error> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text))
        .map_err(|e| Error::new(path.display(), format!("cannot read the configuration: {e}")))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(Error::new(path.display(), "a configuration may be at most 1MiB"));
    }
    let newlines = text.match_indices('\n').map(|(at, _)| at).collect();
    let mut reader = Reader { path, newlines, contents: Contents::default() };
    let table = DeTable::parse(&text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        let line = text.lines().nth(reader.line(at) - 1).unwrap_or_default().trim();
        // Text pasted from a web page or a word processor looks right and is not.
        let cause = if line.contains(['\u{a0}', '“', '”', '‘', '’']) {
            "retype the non-breaking space or curly quote"
        } else {
            error.message()
        };
        let line: String = line.chars().take(60).collect();
        Error::new(reader.source(at), format!("not TOML: {cause}, in `{line}`"))
    })?;
    reader.table("", table.get_ref())?;
    Ok(reader.contents)
}

struct Reader<'a> {
    path: &'a Path,
    newlines: Vec<usize>,
    contents: Contents,
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        self.newlines.partition_point(|&newline| newline < offset) + 1
    }

    fn source(&self, offset: usize) -> Source {
        Source::File { path: self.path.into(), line: self.line(offset) }
    }

    fn table(&mut self, prefix: &str, table: &DeTable) -> Result<(), Error> {
        for (key, item) in table {
            let name = format!("{prefix}{}", key.get_ref());
            let source = self.source(key.span().start);
            let inner = format!("{name}.");
            if let Some(key) = KEYS.iter().find(|key| key.name == name) {
                let value = value(item.get_ref()).map_err(|e| source.refuse(&name, e))?;
                self.contents.values.push((key.name, value, source));
            } else if name == "files" {
                let DeValue::Array(rules) = item.get_ref() else {
                    return Err(Error::new(source, "start each rule with [[files]]"));
                };
                rules.iter().try_for_each(|rule| self.rule(rule))?;
            } else if KEYS.iter().any(|key| key.name.starts_with(&inner)) {
                let DeValue::Table(table) = item.get_ref() else {
                    return Err(Error::new(source, format!("write {name} as a table: [{name}]")));
                };
                self.table(&inner, table)?;
            } else {
                return Err(unknown(source, &name, item.get_ref()));
            }
        }
        Ok(())
    }

    fn rule(&mut self, rule: &Spanned<DeValue>) -> Result<(), Error> {
        let source = self.source(rule.span().start);
        let DeValue::Table(table) = rule.get_ref() else {
            return Err(Error::new(source, "start each rule with [[files]]"));
        };
        if self.contents.rules.0.len() == MAX_RULES {
            return Err(Error::new(source, format!("at most {MAX_RULES} rules may be given")));
        }
        let (mut pattern, mut records, mut pointer) = (None, None, None);
        let (mut size, mut collective_read, mut write_once) = Default::default();
        for (key, item) in table {
            let name = format!("files.{}", key.get_ref());
            let source = self.source(key.span().start);
            let value = value(item.get_ref());
            match key.get_ref().as_ref() {
                "match" => value.and_then(|v| Pattern::new(v.text()?)).map(|p| pattern = Some(p)),
                "records" => value
                    .and_then(|v| v.one_of(&Records::ALL, Records::name))
                    .map(|r| records = Some(r)),
                "pointer" => value
                    .and_then(|v| v.one_of(&Pointer::ALL, Pointer::name))
                    .map(|p| pointer = Some(p)),
                "size" => value.and_then(|v| v.one_of(&Size::ALL, Size::name)).map(|s| size = s),
                "collective_read" => value.and_then(|v| v.switch()).map(|on| collective_read = on),
                "write_once" => value.and_then(|v| v.switch()).map(|on| write_once = on),
                _ => return Err(unknown(source, &name, item.get_ref())),
            }
            .map_err(|problem| source.refuse(&name, problem))?;
        }
        let Some(pattern) = pattern else {
            return Err(Error::new(source, "this rule needs a pattern, such as match = \"*.dat\""));
        };
        self.contents.rules.0.push(Configured {
            pattern,
            records,
            pointer,
            size,
            collective_read,
            write_once,
            source,
        });
        Ok(())
    }
}

fn value(item: &DeValue) -> Result<Value, String> {
    match item {
        DeValue::Array(items) => items
            .iter()
            .map(|item| scalar(item.get_ref()))
            .collect::<Result<_, _>>()
            .map(Value::List),
        item => scalar(item).map(|text| Value::One(text.into())),
    }
}

fn scalar(item: &DeValue) -> Result<String, String> {
    match item {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(on) => Ok(on.to_string()),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|error| error.to_string()),
        other => Err(format!("expected text or a number, not this {}", other.type_str())),
    }
}

fn unknown(source: Source, name: &str, item: &DeValue) -> Error {
    let keys = KEYS.iter().map(|key| key.name).chain(RULE_KEYS);
    let is_table = match item {
        DeValue::Array(items) => items.first().is_some_and(|first| first.get_ref().is_table()),
        item => item.is_table(),
    };
    if is_table {
        let table = nearest(name, keys.filter_map(|key| Some(key.split_once('.')?.0)));
        return Error::new(source, format!("unknown table `{name}`; the nearest is `{table}`"));
    }
    let key = nearest(name, keys);
    let place =
        if !key.contains('.') && name.contains('.') { ", above the first table" } else { "" };
    Error::new(source, format!("unknown key `{name}`; the nearest valid key is `{key}`{place}"))
}
