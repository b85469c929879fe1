//! Keeps a new backing from being made inside another, whose ranks may have joined its files already.

use std::path::Path;

use rustix::fs::CWD;
use rustix::io::Errno;

use super::dirents::{names_in, open_dir, stat_afresh, unless_absent};
use crate::format::layout::{Name, PEERS, STATE_DIR};
use crate::{Error, Result};

/// `path` is canonical.
pub(super) fn refuse_inside_state(path: &Path) -> Result<()> {
    let Some(state) = path.ancestors().find(|dir| dir.ends_with(STATE_DIR)) else { return Ok(()) };
    let message = format!(
        "the backing {path:?} is inside {state:?}, which is for plaitfs's own state; choose another"
    );
    Err(Error::new(Errno::INVAL, message))
}

/// `path` is canonical.
pub(super) fn refuse_inside_busy(path: &Path) -> Result<()> {
    for outer in path.ancestors().skip(1) {
        let why = match has_cards(outer) {
            Ok(false) => continue,
            Ok(true) => "is in use".to_owned(),
            Err(error) => format!("may be a backing in use ({error})"),
        };
        let message = format!(
            "{path:?} is inside {outer:?}, which {why}; mount that as the backing instead, or \
             choose a directory outside it"
        );
        return Err(Error::new(Errno::INVAL, message));
    }
    Ok(())
}

fn has_cards(dir: &Path) -> Result<bool> {
    // A directory above the backing need not be readable, so a lookup has to do. This makes it fresh.
    stat_afresh(CWD, dir)?;
    let open = || open_dir(CWD, dir.join(STATE_DIR));
    let state = match open().or_else(|_| open()) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(false),
        state => state?,
    };
    let cards = unless_absent(&state, &Name::top(PEERS), || names_in(&state, PEERS))?;
    Ok(cards.iter().flatten().any(|name| !name.starts_with('.')))
}
