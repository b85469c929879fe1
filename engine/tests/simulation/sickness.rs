//! What goes wrong with one node's view of the backing, and stays wrong, while the node is on the fabric.

use std::mem::{Discriminant, discriminant};

use fastrand::Rng;
use plaitfs_engine::backing::Op;
use rustix::io::Errno;

use crate::world::{MILLI, Time};

/// None of these says anything about the name that the call was for.
pub const ERRORS: [Errno; 9] = [
    Errno::STALE,
    Errno::NOENT,
    Errno::IO,
    Errno::ROFS,
    Errno::NOSPC,
    Errno::DQUOT,
    Errno::ACCESS,
    Errno::BADMSG,
    Errno::HOSTUNREACH,
];

#[derive(Clone, Copy, Debug)]
pub enum Symptom {
    /// Operations stop wherever they are, and go on afterwards.
    Hangs,
    /// Each takes this much longer.
    Crawls(Time),
    /// Each takes this much longer for each of its bytes.
    Starves(Time),
    Fails(Errno, Calls),
}

#[derive(Clone, Copy, Debug)]
pub enum Calls {
    All,
    Changes,
    Like(Discriminant<Op>),
}

pub fn changes(op: &Op) -> bool {
    !matches!(
        op,
        Op::List(_)
            | Op::Lookup(_)
            | Op::Stat(_)
            | Op::StatOpen(_)
            | Op::Read { .. }
            | Op::Find { .. }
            | Op::SyncName(_)
            | Op::SyncDir(_)
    )
}

impl Symptom {
    /// `op` is the first that it may strike.
    pub fn draw(rng: &mut Rng, op: &Op) -> Self {
        let errno = ERRORS[rng.usize(..ERRORS.len())];
        match rng.u8(0..7) {
            0 | 1 => Self::Hangs,
            2 => Self::Crawls(rng.i64(300 * MILLI..3000 * MILLI)),
            3 | 4 => Self::Fails(errno, Calls::All),
            5 => Self::Fails(errno, Calls::Changes),
            _ => Self::Fails(errno, Calls::Like(discriminant(op))),
        }
    }

    pub fn error(self, op: &Op) -> Option<Errno> {
        let Self::Fails(errno, calls) = self else { return None };
        match calls {
            Calls::All => true,
            Calls::Changes => changes(op),
            Calls::Like(kind) => kind == discriminant(op),
        }
        .then_some(errno)
    }
}
