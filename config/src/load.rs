//! Lays flags over variables over the file over the defaults, and says which gave each value.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::one_line;
use crate::keys::{KEYS, Key};
use crate::value::Value;
use crate::{Config, Environment, Error, Flags, file};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Default,
    File { path: PathBuf, line: usize },
    Variable(String),
    Flag(&'static str),
}

/// Where a [`Config`] came from.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The file that was read, if any.
    pub file: Option<PathBuf>,
    keys: BTreeMap<&'static str, Source>,
}

impl Sources {
    /// The source of a key, such as `merge.interval`.
    pub fn of(&self, key: &str) -> &Source {
        self.keys.get(key).unwrap_or(&Source::Default)
    }
}

impl Source {
    pub(crate) fn refuse(&self, key: &str, problem: String) -> Error {
        match self {
            Source::File { .. } => Error::new(self, format!("{key}: {problem}")),
            _ => Error::new(self, problem),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::Default => f.write_str("default"),
            Source::File { path, line } => write!(f, "{}:{line}", path.display()),
            Source::Variable(name) => f.write_str(name),
            Source::Flag(name) => f.write_str(name),
        }
    }
}

impl Config {
    /// Flags over `PLAIT_*` variables over the file over the defaults.
    pub fn load(flags: &Flags) -> Result<Config, Error> {
        Config::load_in(flags, &Environment::current())
    }

    /// [`Config::load`] in a given environment.
    pub fn load_in(flags: &Flags, environment: &Environment) -> Result<Config, Error> {
        let named = flags.config.as_deref().or(environment.get("PLAIT_CONFIG").map(Path::new));
        let path = match named {
            Some(path) => {
                Some(environment.expand_home(path).map_err(|e| Error::new(path.display(), e))?)
            }
            None => environment.search_path().find(|path| path.exists()),
        };
        Config::layer(path, environment, |key| {
            let name = key.variable();
            let variable = Value::of(&environment.get(&name)).map(|v| (v, Source::Variable(name)));
            let flag = (key.flag.1)(flags).map(|v| (v, Source::Flag(key.flag.0)));
            variable.into_iter().chain(flag).collect()
        })
    }

    /// Validates one file by itself: no variable or flag can hide a mistake in it.
    pub fn check(file: &Path) -> Result<(), Error> {
        Config::layer(Some(file.into()), &Environment::current(), |_| Vec::new()).map(drop)
    }

    fn layer(
        path: Option<PathBuf>,
        environment: &Environment,
        overrides: impl Fn(&Key) -> Vec<(Value, Source)>,
    ) -> Result<Config, Error> {
        let contents = path.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let mut config = Config { files: contents.rules, ..Config::default() };
        config.sources.file = path;
        for key in KEYS {
            let in_file = contents.values.iter().filter(|(name, ..)| *name == key.name);
            let mut layers: Vec<_> = in_file.map(|(_, v, s)| (v.clone(), s.clone())).collect();
            layers.extend(overrides(key));
            // Only the path that wins is expanded: a site's `$SLURM_JOB_ID` must not stop a user
            // who overrides it outside a job.
            if let Some((value, source)) = layers.last_mut().filter(|_| key.is_path) {
                let path = resolve(value, source, environment);
                *value = Value::One(path.map_err(|e| source.refuse(key.name, e))?.into());
            }
            for (value, source) in layers {
                (key.set)(&mut config, &value).map_err(|e| source.refuse(key.name, e))?;
                config.sources.keys.insert(key.name, source);
            }
        }
        Ok(config)
    }

    /// The effective settings as TOML, each with its source in a comment.
    pub fn show(&self) -> String {
        let line = |setting: String, source: &Source| {
            format!("{setting:<32} # {}\n", one_line(&source.to_string()))
        };
        let mut shown = String::new();
        let mut current_table = "";
        for key in KEYS {
            let (table, leaf) = key.name.split_once('.').unwrap_or(("", key.name));
            if table != current_table {
                shown += &format!("\n[{table}]\n");
                current_table = table;
            }
            let setting = match (key.get)(self) {
                Some(value) => format!("{leaf} = {value}"),
                None => format!("# {leaf} is not set"),
            };
            shown += &line(setting, self.sources.of(key.name));
        }
        for rule in &self.files.0 {
            shown += "\n";
            shown += &line("[[files]]".into(), &rule.source);
            shown += &format!("match = {}\n", toml::Value::from(rule.pattern.text.as_str()));
            if let Some(records) = rule.records {
                shown += &format!("records = \"{}\"\n", records.name());
            }
            if let Some(pointer) = rule.pointer {
                shown += &format!("pointer = \"{}\"\n", pointer.name());
            }
            shown += &format!("size = \"{}\"\n", rule.size.name());
            if rule.collective_read {
                shown += "collective_read = true\n";
            }
            if rule.write_once {
                shown += "write_once = true\n";
            }
        }
        shown
    }
}

fn resolve(value: &Value, source: &Source, environment: &Environment) -> Result<PathBuf, String> {
    let path = value.path()?;
    match source {
        Source::File { path: file, .. } => {
            let file = std::path::absolute(file).map_err(|error| error.to_string())?;
            Ok(file.parent().unwrap_or(&file).join(environment.expand(&path)?))
        }
        Source::Variable(_) => environment.expand(&path),
        // The shell has had its turn, so a `$` that is left belongs to the name. Shells leave the
        // `~` of `--journal-dir=~/j`.
        Source::Flag(_) | Source::Default => environment.expand_home(&path),
    }
}
