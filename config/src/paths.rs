//! The environment, and the expansion of `~` and `$VARIABLES` in paths.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// What loading reads from its surroundings. Tests make their own.
#[derive(Clone, Debug)]
pub struct Environment {
    pub variables: HashMap<OsString, OsString>,
    /// Where an administrator's `plait.toml` is looked for.
    pub system_dir: PathBuf,
}

impl Environment {
    /// The environment of this process.
    pub fn current() -> Self {
        Environment { variables: std::env::vars_os().collect(), system_dir: "/etc/plait".into() }
    }

    /// An empty variable counts as unset, so that `$SCRATCH/run` never becomes `/run`.
    pub(crate) fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.variables.get(name.as_ref()).map(OsString::as_os_str).filter(|v| !v.is_empty())
    }

    /// The files that are tried, in order, when none is named.
    pub(crate) fn search_path(&self) -> impl Iterator<Item = PathBuf> {
        let xdg = self.get("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let user = xdg.or_else(|| Some(Path::new(self.get("HOME")?).join(".config")));
        let dirs = user.map(|dir| dir.join("plait")).into_iter().chain([self.system_dir.clone()]);
        dirs.map(|dir| dir.join("plait.toml"))
    }

    /// Replaces a leading `~`.
    pub(crate) fn expand_home(&self, path: &Path) -> Result<PathBuf, String> {
        match path.strip_prefix("~") {
            Ok(rest) => {
                let home = self.get("HOME").ok_or("~ needs $HOME, which is not set")?;
                Ok(Path::new(home).iter().chain(rest).collect())
            }
            Err(_) => Ok(path.into()),
        }
    }

    /// Replaces `$NAME`, `${NAME}` and a leading `~`. `$$` is a dollar sign.
    pub(crate) fn expand(&self, path: &Path) -> Result<PathBuf, String> {
        let mut rest = path.as_os_str().as_bytes();
        if matches!(rest, [b'~', next, ..] if *next != b'/') {
            return Err("~NAME is not expanded; write the whole path".into());
        }
        let mut expanded = OsString::new();
        while let Some(dollar) = rest.iter().position(|&b| b == b'$') {
            expanded.push(OsStr::from_bytes(&rest[..dollar]));
            rest = &rest[dollar + 1..];
            if let Some(after) = rest.strip_prefix(b"$") {
                expanded.push("$");
                rest = after;
                continue;
            }
            let name;
            (name, rest) = split_name(rest)
                .ok_or("write a variable as $NAME or ${NAME}, and a dollar sign as $$")?;
            let unset = || format!("${} is not set; set it, or change the path", name.display());
            expanded.push(self.get(name).ok_or_else(unset)?);
        }
        expanded.push(OsStr::from_bytes(rest));
        self.expand_home(Path::new(&expanded))
    }
}

/// Takes `NAME` or `{NAME}` off the front.
fn split_name(text: &[u8]) -> Option<(&OsStr, &[u8])> {
    let braced = text.strip_prefix(b"{");
    let text = braced.unwrap_or(text);
    let length = text.iter().take_while(|b| b.is_ascii_alphanumeric() || **b == b'_').count();
    let (name, rest) = text.split_at(length);
    let rest = if braced.is_some() { rest.strip_prefix(b"}")? } else { rest };
    (length > 0).then(|| (OsStr::from_bytes(name), rest))
}
