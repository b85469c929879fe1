//! The merge before a read or an edit. It succeeds only if no record that is known to be due was left out.

use rustix::io::Errno;

use super::route::Router;
use crate::error::{Hindrance, Kind};
use crate::runtime::backoff;
use crate::wire::Ask;
use crate::{Error, File, RankId, Result};

/// A suspension can use up all of the time in one attempt.
const MIN_ATTEMPTS: u32 = 4;

/// How many deadlines a call waits for records that are withheld.
fn patience(hindrance: Hindrance) -> u32 {
    match hindrance {
        Hindrance::Slow => 30,
        Hindrance::Failing => 2,
    }
}

pub fn withheld(rank: RankId, hindrance: Hindrance) -> Error {
    let message = format!("rank {rank:?} has records for the file that it cannot merge yet");
    Error::new(Errno::IO, message).of_kind(Kind::Withheld(hindrance))
}

/// An owner passes over a rank that it cannot reach, so this rank checks for its own records.
pub async fn merge_all(router: &Router, file: File, ask: Ask) -> Result<bool> {
    let (env, members, started) = (&router.env, &router.members, router.env.runtime.now());
    let own = members.of(file).map(|member| member.info.id).filter(|id| id.rank == env.me);
    let mut due: Vec<_> = own.filter_map(|id| Some((id, env.journal.backlog(id)?.end))).collect();
    let is_left_out =
        |&(id, end): &_| members.live(file, id).is_some() && !env.journal.has_merged(id, end);
    let mut attempts = 0;
    loop {
        let error = match router.request(file, ask).await {
            Ok(true) if due.iter().any(is_left_out) => withheld(env.me, Hindrance::Failing),
            Err(error) => error,
            merged => return merged,
        };
        let Kind::Withheld(hindrance) = error.kind() else { return Err(error) };
        let waited = env.runtime.now().since(started);
        if attempts >= MIN_ATTEMPTS && waited > env.settings.deadline * patience(hindrance) {
            env.report.error(&error);
            return Err(error);
        }
        env.runtime.sleep(backoff(attempts).min(env.settings.deadline / 8)).await;
        attempts += 1;
        due.iter_mut().for_each(|(id, end)| *end = env.journal.settle_end(*id, *end));
    }
}
