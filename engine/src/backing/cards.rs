//! Cards: how ranks find each other, and how anyone finds the journal of a dead one.
//!
//! A card stands from before a rank's first message until its process is gone and its journal is
//! merged. Its absence tells the other ranks to stop allowing for that rank.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::disk::read_fully;
use super::group::Audience;
use super::root::write_new;
use super::{Backing, Op};
use crate::format::VERSION;
use crate::format::envelope::too_new;
use crate::format::layout::Name;
use crate::{Context, Error, RankId, Result};

const MAX_CARD: usize = 64 << 10;

/// `A` is the rank's address on the fabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card<A> {
    pub version: u16,
    /// The version of the rank's messages. The first release names none.
    #[serde(default = "first_wire")]
    pub wire: u16,
    pub rank: RankId,
    pub host: String,
    /// The kernel's boot id: with `host`, it shows whether `journal_dir` can be inspected from here.
    pub boot: String,
    pub pid: u32,
    /// The rank's number under `--mpi`.
    pub number: Option<u32>,
    pub journal_dir: PathBuf,
    pub mountpoint: Option<PathBuf>,
    pub address: A,
    /// Another member of the backing's group may have written it, so its journal is not to be looked for.
    #[serde(skip)]
    pub foreign: bool,
}

fn first_wire() -> u16 {
    1
}

impl Backing {
    pub fn write_card<A: Serialize>(&self, card: &Card<A>) -> Result<()> {
        let text = serde_json::to_vec(card).map_err(std::io::Error::from)?;
        let temp = Name::temp(card.rank, 0);
        let (from, to) = (temp.clone(), Name::card(card.rank));
        let create = || {
            if self.audience == Audience::User {
                return self.perform(&Op::create(temp.clone(), 0, text)).map(drop);
            }
            let (dir, mode) =
                (self.open_entry(&temp.split().0, OFlags::DIRECTORY)?, self.audience.file_mode());
            write_new(dir, temp.split().1, &text, mode - Mode::WGRP)
                .context(|| format!("cannot write {temp}"))
        };
        let steps = [Op::Rename { from, to: to.clone() }, Op::SyncName(to)];
        let written =
            create().and_then(|()| steps.iter().try_for_each(|op| self.perform(op).map(drop)));
        if written.is_err() {
            let _ = self.perform(&Op::Unlink(temp));
        }
        written
    }

    pub fn read_card<A: DeserializeOwned>(&self, rank: RankId) -> Result<Card<A>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u16,
        }
        let name = Name::card(rank);
        let file = self.open_file(&name, OFlags::RDONLY)?;
        self.refresh(&file)?;
        let text = read_fully(&file, 0, MAX_CARD)?;
        let is_own = |meta: Metadata| meta.uid() == geteuid().as_raw() && meta.mode() & 0o022 == 0;
        let foreign = self.audience != Audience::User && !is_own(file.metadata()?);
        if serde_json::from_slice(&text).is_ok_and(|Versioned { version }| version > VERSION) {
            return Err(too_new(format_args!("card {name}")));
        }
        serde_json::from_slice(&text)
            .map(|card| Card { foreign, ..card })
            .map_err(|error| Error::damaged(format!("{name} is damaged: {error}")))
    }
}
