//! A value as it was typed, in a flag, a variable or the file, and its readings.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use humantime::format_duration;

use crate::{format_size, parse_duration, parse_size};

#[derive(Clone, Debug)]
pub(crate) enum Value {
    /// Numbers and booleans are text too, so `4` and `"4"` read alike.
    One(OsString),
    List(Vec<String>),
}

impl Value {
    pub fn of(given: &Option<impl AsRef<OsStr>>) -> Option<Value> {
        given.as_ref().map(|text| Value::One(text.as_ref().into()))
    }

    fn single(&self) -> Result<&OsStr, String> {
        match self {
            Value::One(text) if text.is_empty() => {
                Err("the value is empty; give one, or leave the key out".into())
            }
            Value::One(text) => Ok(text),
            Value::List(_) => Err("expected one value, not a list".into()),
        }
    }

    pub fn path(&self) -> Result<PathBuf, String> {
        self.single().map(PathBuf::from)
    }

    pub fn text(&self) -> Result<&str, String> {
        let text = self.single()?;
        text.to_str().map(str::trim).ok_or_else(|| format!("{text:?} is not UTF-8"))
    }

    pub fn switch(&self) -> Result<bool, String> {
        let text = self.text()?;
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }

    pub fn one_of<T: Copy>(&self, choices: &[T], name: fn(T) -> &'static str) -> Result<T, String> {
        let text = self.text()?;
        choices.iter().copied().find(|&c| name(c).eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&c| name(c)).collect();
            format!("{text:?} is not one of {}", names.join(", "))
        })
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Result<usize, String> {
        let text = self.text()?;
        text.parse().ok().filter(|n| range.contains(n)).ok_or_else(|| {
            format!("{text:?} is not a whole number from {} to {}", range.start(), range.end())
        })
    }

    /// A bare port is on loopback.
    pub fn socket(&self) -> Result<SocketAddr, String> {
        let text = self.text()?;
        let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
        let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
        address.map_err(|_| format!("{text:?} is neither a port nor an address like 10.0.0.5:9477"))
    }

    /// One port, or the first and the last.
    pub fn ports(&self) -> Result<RangeInclusive<u16>, String> {
        let text = self.text()?;
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match [first, last].map(|port| port.trim().parse::<u16>()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
            _ => {
                Err(format!("{text:?} is not a range of ports from 1 to 65535, like \"7000-7099\""))
            }
        }
    }

    pub fn size(&self, range: RangeInclusive<u64>) -> Result<u64, String> {
        self.within(parse_size, range, format_size)
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Result<Duration, String> {
        self.within(parse_duration, range, |t| format_duration(t).to_string())
    }

    fn within<T: Copy + PartialOrd>(
        &self,
        parse: fn(&str) -> Result<T, String>,
        range: RangeInclusive<T>,
        print: fn(T) -> String,
    ) -> Result<T, String> {
        let value = parse(self.text()?)?;
        if range.contains(&value) {
            return Ok(value);
        }
        let (value, least, most) = (print(value), print(*range.start()), print(*range.end()));
        Err(format!("{value} is out of range; give {least} to {most}"))
    }

    /// Distinct names, from a list or from text with commas or spaces between them.
    pub fn names(&self, most: usize) -> Result<Vec<String>, String> {
        let joined = match self {
            Value::One(_) => self.text()?.to_owned(),
            Value::List(items) => items.join(","),
        };
        let mut names: Vec<String> = Vec::new();
        for name in joined.split(|c: char| c == ',' || c.is_whitespace()).filter(|n| !n.is_empty())
        {
            if names.iter().any(|earlier| earlier == name) {
                return Err(format!("{name:?} is named twice"));
            }
            if names.len() == most {
                return Err(format!("at most {most} may be named"));
            }
            names.push(name.into());
        }
        // `--rail "$UNSET"` must not quietly turn into the default.
        if names.is_empty() && !matches!(self, Value::List(items) if items.is_empty()) {
            return Err("the name is empty".into());
        }
        Ok(names)
    }
}
