//! Cards: how ranks find each other, and how anyone finds the journal of a dead one.
//!
//! A card stands from before a rank's first message until its process is gone and its journal is
//! merged. Its absence tells the other ranks to stop allowing for that rank.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Backing, Op};
use crate::format::VERSION;
use crate::format::envelope::too_new;
use crate::format::layout::Name;
use crate::{Error, RankId, Result};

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
}

fn first_wire() -> u16 {
    1
}

impl Backing {
    pub fn write_card<A: Serialize>(&self, card: &Card<A>) -> Result<()> {
        let text = serde_json::to_vec(card).map_err(std::io::Error::from)?;
        let temp = Name::temp(card.rank, 0);
        let (from, to) = (temp.clone(), Name::card(card.rank));
        let steps = [
            Op::create(temp.clone(), 0, text),
            Op::Rename { from, to: to.clone() },
            Op::SyncName(to),
        ];
        let written = steps.iter().try_for_each(|op| self.perform(op).map(drop));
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
        let text = self.read(&name, 0, MAX_CARD)?;
        if serde_json::from_slice(&text).is_ok_and(|Versioned { version }| version > VERSION) {
            return Err(too_new(format_args!("card {name}")));
        }
        serde_json::from_slice(&text)
            .map_err(|error| Error::damaged(format!("{name} is damaged: {error}")))
    }
}
