//! The task that serves one file: loads its head, and runs epochs while they are wanted.

use std::rc::Rc;
use std::time::Duration;

use futures::future::{OptionFuture, join};
use rustix::io::Errno;

use super::committer::Committer;
use super::edits::{self, Found};
use super::main_file::MainFile;
use super::phases::{Halt, Staged, Tip};
use super::preparer::Preparer;
use super::requests::{Mailbox, Query, Requests};
use super::restore::restore;
use crate::env::Env;
use crate::epoch::{Progress, Proposed, Standing};
use crate::format::frame::{Frame, Pin, State, Work};
use crate::format::layout::Name;
use crate::format::listing::{Head, Item};
use crate::runtime::{Semaphore, Shared, backoff};
use crate::store::{Anchor, Known};
use crate::wire::{Answer, Ask, Job, Purpose, Request, Terms};
use crate::{Error, File, FileKey, Result, Stamp};

/// How many files a rank runs an epoch for at once.
const MAX_BUSY_FILES: u64 = 32;
/// Epochs in one turn, after which other files and other kinds of request get theirs.
const MAX_PIPELINED: u32 = 16;
/// Damage must be seen this many times, over this many pauses, before a file's state is given up.
const DAMAGE_TRIES: u32 = 5;
const DAMAGE_PAUSE: Duration = Duration::from_millis(300);
/// Failures to stage an epoch that are retried in another way before they are reported.
const QUIET_RETRIES: u32 = 6;
/// The least time between epochs that nobody waits for, over all of a rank's files.
const BACKGROUND_GAP: Duration = Duration::from_millis(4);
/// Of the wait before an epoch is taken from a stalled rank once more.
const MAX_DOUBLINGS: u64 = 8;

/// What the tasks of a rank's files share.
pub struct Common {
    pub env: Rc<Env>,
    turns: Semaphore,
    /// When the next epoch that nobody is waiting for may start.
    next_background: Shared<Stamp>,
    found: Found,
}

impl Common {
    pub fn new(env: Rc<Env>) -> Self {
        let (turns, next_background) = (Semaphore::new(MAX_BUSY_FILES), Shared::new(Stamp::MIN));
        Self { env, turns, next_background, found: Found::default() }
    }
}

/// Serves a file's requests until there are none, and this rank is not its owner.
pub async fn serve(common: Rc<Common>, key: FileKey, mailbox: Mailbox) {
    let env = &common.env;
    while !mailbox.is_empty() {
        let mut requests = Requests::new(env.clone(), mailbox.clone());
        let loaded = Box::pin(load(env, key, &requests)).await;
        let answer = loaded.as_ref().map(|_| Answer::NotOwner).map_err(Error::clone);
        if let Ok(Some((tip, takeover))) = loaded {
            let file = tip.file;
            requests.answer(|query| query.file != file, Ok(Answer::NotOwner));
            let (preparer, committer) =
                (Preparer::new(env.clone(), file), Committer::new(env.clone(), tip, takeover));
            let (deserted, complete_to, requests) = (false, Stamp::MIN, &mut requests);
            Owner {
                common: &common,
                env,
                file,
                requests,
                preparer,
                committer,
                deserted,
                complete_to,
            }
            .serve()
            .await;
        }
        requests.answer(|_| true, answer);
    }
}

/// Gives the head's epoch, and why it is taken over. None if it has an owner that no request may depose.
async fn load(
    env: &Env,
    key: FileKey,
    requests: &Requests,
) -> Result<Option<(Tip, Option<Error>)>> {
    let (store, mut last, mut tries) = (env.disk.store(), None, 0);
    let (head, frame) = loop {
        let Some(head) = store.listing(key).await?.head() else { return Ok(None) };
        let entitled = |query: &Query| {
            let free =
                query.from == env.me && (head.owner().is_none() || head.owner() == query.over);
            query.file.id == head.id && (free || head.owner() == Some(env.me))
        };
        if !requests.iter().any(entitled) || last.replace(head).is_some_and(|last| last != head) {
            return Ok(None);
        }
        tries += 1;
        match store.read_frame(key, head).await {
            Ok(frame) => break (head, frame),
            Err(error) if !error.is_damage() => return Err(error),
            Err(error) if tries > DAMAGE_TRIES => {
                return give_up(env, key, head, &error).await.map(|()| None);
            }
            // Most likely the head has moved on, and the frame's extent was used again.
            Err(_) => env.runtime.sleep(DAMAGE_PAUSE * (tries - 1).min(1)).await,
        }
    };
    let deposes = requests.iter().filter(|query| query.over == head.owner());
    let takeover = deposes.filter_map(|query| query.because.clone()).next();
    if !head.is_finished() && takeover.as_ref().is_some_and(Error::is_silence) {
        for _ in 0..deadlines_owed(&frame) {
            if !env.peers.is_sick(head.rank)
                || env.peers.call(head.rank, Request::Ping).await.is_err()
            {
                break;
            }
            env.runtime.sleep(env.settings.deadline).await;
            if store.listing(key).await?.head() != Some(head) {
                return Ok(None);
            }
        }
    }
    // Otherwise each owner in turn would wait a whole deadline for the same dead rank.
    let State { members, unconfirmed, .. } = &frame.state;
    let absent = members.iter().filter(|member| member.missed || member.voided.is_some());
    let silent = unconfirmed.iter().map(|writer| writer.rank);
    absent.map(|member| member.holder).chain(silent).for_each(|rank| env.peers.doubt(rank));
    Ok(Some((Tip { file: File { key, id: head.id }, head, frame }, takeover)))
}

/// If one rank after another stalls on an epoch, it is the epoch that is slow. Each gets longer.
fn deadlines_owed(Frame { state, .. }: &Frame) -> u32 {
    let stalled =
        |back: &u64| state.unconfirmed.iter().any(|it| it.epoch.0 + back == state.epoch.0);
    (1 << (1..=MAX_DOUBLINGS).take_while(stalled).count()) - 1
}

/// Takes a file as it is, since its state cannot be read. Unmerged records go to `lost+found`.
async fn give_up(env: &Env, key: FileKey, head: Head, cause: &Error) -> Result<()> {
    if env.disk.store().remove_state(key, head, true).await?.is_some() {
        let message = format!(
            "the state of inode {} is damaged ({cause}); its index is in lost+found",
            key.0
        );
        env.report.error(&Error::damaged(message));
    }
    Ok(())
}

struct Owner<'a> {
    common: &'a Common,
    env: &'a Env,
    file: File,
    requests: &'a mut Requests,
    preparer: Preparer,
    committer: Committer,
    /// Nothing keeps the file active any more: the next epoch should put it to rest.
    deserted: bool,
    /// See [`Progress`]. This is of the last turn that appended, or had nothing to.
    complete_to: Stamp,
}

impl Owner<'_> {
    fn admit(&mut self) {
        self.requests.admit(Some(self.committer.tip()).filter(|_| self.committer.is_finished()));
    }

    async fn serve(&mut self) {
        let (env, changed) = (self.env, self.requests.mailbox.changed.clone());
        let (runtime, mut failures, mut damage) = (&env.runtime, 0, 0);
        loop {
            self.admit();
            let (idle, tip) = (self.requests.is_empty(), self.committer.tip());
            if self.requests.outdate(tip) || (idle && tip.head.owner() != Some(env.me)) {
                return;
            }
            let chores = !self.committer.is_finished() || self.deserted || runtime.is_leaving();
            if idle && !chores {
                changed.wait().await;
                continue;
            }
            if !chores && !self.requests.are_urgent() && self.pace().await {
                continue;
            }

            let turn = self.common.turns.acquire(1).await;
            // Large futures are boxed: most files' owners are only waiting.
            let outcome = Box::pin(self.take_turn()).await;
            drop(turn);
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            damage = if matches!(&outcome, Err(Halt::Failed(it)) if it.is_damage()) {
                damage + 1
            } else {
                0
            };
            if matches!(&outcome, Err(Halt::Retry(error)) if error.is_no_space()) {
                self.preparer.note_room(false);
            }
            let head = self.committer.tip().head;
            let failed = matches!(outcome, Err(Halt::Retry(_) | Halt::Failed(_)));
            let deposed = failed && matches!(self.committer.verify().await, Err(Halt::Deposed));
            match if deposed { Err(Halt::Deposed) } else { outcome } {
                Ok(()) => {}
                Err(Halt::Deposed) => {
                    return Box::pin(restore(env, &self.committer))
                        .await
                        .unwrap_or_else(|it| env.report.error(&it));
                }
                Err(Halt::Retry(_)) if failures <= QUIET_RETRIES => {
                    runtime.sleep(backoff(failures) / 4).await
                }
                Err(Halt::Failed(error)) if damage > DAMAGE_TRIES => {
                    let given_up = Box::pin(give_up(env, self.file.key, head, &error)).await;
                    return given_up.unwrap_or_else(|error| self.requests.fail(&error));
                }
                Err(_) if damage > 0 => runtime.sleep(DAMAGE_PAUSE).await,
                Err(Halt::Failed(error) | Halt::Retry(error)) => {
                    if Box::pin(self.drop_if_removed()).await {
                        return;
                    }
                    self.requests.fail(&error);
                    if runtime.is_leaving() {
                        return;
                    }
                    if self.requests.mailbox.is_empty() {
                        runtime.wait_until(runtime.now() + backoff(failures), &changed).await;
                    }
                }
            }
        }
    }

    /// Holds back an epoch that nobody is waiting for. Says whether something new cut that short.
    async fn pace(&mut self) -> bool {
        let Env { runtime, settings, .. } = self.env;
        let slot = self.common.next_background.get().max(runtime.now());
        self.common.next_background.with(|next| *next = slot + BACKGROUND_GAP);
        let due = slot.max(self.requests.last_cut + settings.interval / 2);
        while runtime.wait_until(due, &self.requests.mailbox.changed).await {
            self.admit();
            if self.requests.are_urgent() || runtime.is_leaving() {
                return true;
            }
        }
        false
    }

    async fn take_turn(&mut self) -> Result<(), Halt> {
        if !self.committer.is_finished() {
            match self.committer.conclude(Progress::default(), self.requests).await {
                Err(Halt::Failed(error)) if !error.is_damage() && self.can_truncate_instead() => {}
                finished => return finished,
            }
        }
        let edit = self
            .requests
            .next_edit(self.file)
            .map(|query| (query.from, query.edit(), query.job.clone()));
        let mut proposed = self.committer.propose();
        if let Some((_, Some(id), _)) = edit
            && proposed.state.edits.contains(&id)
        {
            return self.committer.confirm(proposed.progress, self.requests).await;
        }
        self.inspect(&mut proposed).await?;
        let Some((asker, id, job)) = edit else { return self.merge(proposed).await };
        let its = |query: &Query| query.edit() == id;
        let staged = match job {
            Job::Edit { id, .. } if proposed.state.pin.is_some() => {
                let parts = (&self.preparer, &mut self.committer, &mut *self.requests);
                let staged =
                    edits::stage((self.env, &self.common.found), parts, proposed, (asker, id));
                staged.await?.inspect(|staged| self.deserted = !staged.proposed.attended)
            }
            Job::Round(id, parts) if proposed.state.pin.is_some() => {
                let staged = self.preparer.round(proposed, (id, &parts), self.complete_to).await;
                let refusal = |(task, cause)| {
                    Error::new(Errno::AGAIN, format!("missing task {task}, since {cause}"))
                };
                staged
                    .map_err(|lost| self.requests.answer(its, Ok(Answer::Refused(refusal(lost)))))
                    .ok()
            }
            // With no pin the file has no member, and only the rank that wants an edit can pin it.
            job => {
                let answer = if let Job::Round(..) = job { Answer::Gone } else { Answer::NotOwner };
                self.requests.answer(its, Ok(answer));
                None
            }
        };
        let Some(staged) = staged else { return Ok(()) };
        let progress = staged.proposed.progress;
        self.committer.decide(staged, self.requests).await?;
        self.committer.conclude(progress, self.requests).await
    }

    /// Whether a waiting truncation makes the head's unfinished append pointless. On a full backing
    /// that is the only way forward.
    fn can_truncate_instead(&self) -> bool {
        let Frame { work, state, .. } = &self.committer.tip().frame;
        match (self.requests.next_edit(self.file).map(|query| &query.job), work.appended()) {
            (Some(Job::Edit { id, truncates_to: Some(len) }), Some([first, ..])) => {
                self.committer.is_durable() && !state.edits.contains(id) && *len <= first.offset
            }
            _ => false,
        }
    }

    /// Appends what the members have. Under a backlog, each epoch is prepared while the last is written.
    async fn merge(&mut self, proposed: Proposed) -> Result<(), Halt> {
        if self.env.runtime.is_leaving() && self.requests.is_empty() {
            return self.rest(proposed).await;
        }
        // With no pin there can be no member. A rank that wants to join will pin the file itself.
        if proposed.state.pin.is_none() {
            let joins = |it: &Query| matches!(it.job, Job::Ask(Ask::Join(stream)) if stream.rank == it.from);
            self.requests.answer(joins, Ok(Answer::NotOwner));
        }
        // A rank that has been away must not seal held lines for a request that is long over.
        if self.requests.iter().any(|it| matches!(it.job, Job::Ask(Ask::Barrier(Purpose::Edit)))) {
            self.committer.verify().await?;
        }
        let mut staged = self.preparer.append(proposed, self.requests.begin_cut(self.file)).await?;
        self.complete_to = staged.proposed.progress.complete_to;
        if staged.builders.is_empty() {
            if !staged.proposed.attended {
                return self.rest(staged.proposed).await;
            }
            if !self.committer.is_worth_deciding(&staged.proposed, self.requests) {
                return self.committer.confirm(staged.proposed.progress, self.requests).await;
            }
        }
        for count in 1.. {
            let Proposed { progress, partial, attended, .. } = staged.proposed;
            let appends = !staged.builders.is_empty();
            (self.deserted, self.complete_to) = (!attended, progress.complete_to);
            self.committer.decide(staged, self.requests).await?;
            if appends {
                self.preparer.note_room(true);
            }
            self.admit();
            let busy =
                partial && count < MAX_PIPELINED && self.requests.next_edit(self.file).is_none();
            let next = OptionFuture::from(busy.then(|| {
                // It supposes that the head's writers all confirm.
                let mut next = Proposed::after(&self.committer.tip().frame.state, &[]);
                next.progress.removed = progress.removed;
                self.preparer.append(next, self.requests.begin_cut(self.file))
            }));
            let (finished, next) =
                join(self.committer.conclude(progress, self.requests), next).await;
            let Some(Ok(next)) = next else { return finished };
            if finished.is_err() || !self.still_fits(&next).await {
                next.withdraw(self.env);
                return finished;
            }
            staged = next;
        }
        Ok(())
    }

    async fn rest(&mut self, proposed: Proposed) -> Result<(), Halt> {
        let rested = self.committer.rest(proposed, self.requests).await;
        self.deserted = rested.is_err();
        rested
    }

    /// Whether an epoch that was staged early can follow the head as it now is.
    async fn still_fits(&self, next: &Staged) -> bool {
        let state = &self.committer.tip().frame.state;
        let follows =
            next.proposed.state.epoch == state.epoch.next() && next.proposed.work != Work::None;
        follows
            && MainFile::new(self.env, self.file)
                .stat(state)
                .await
                .is_ok_and(|it| it.size == state.len)
    }

    /// Pins the main file if a request needs it, and takes in what was done to it from outside.
    async fn inspect(&mut self, proposed: &mut Proposed) -> Result<(), Halt> {
        let (env, file, state) = (self.env, self.file, &mut proposed.state);
        if state.pin.is_none() {
            let moved =
                |it: &Query| it.anchor.as_ref().is_some_and(|anchor| anchor.inode != state.inode);
            self.requests.answer(
                moved,
                Err(Error::new(Errno::STALE, "the file has moved to a fresh inode")),
            );
        }
        let anchor: Option<Anchor> = self.requests.iter().find_map(|query| query.anchor.clone());
        let stat = match (state.pin, anchor) {
            (Some(_), anchor) => {
                if let Some(anchor) = anchor.filter(|anchor| anchor.inode == state.inode) {
                    state.path = anchor.path;
                }
                MainFile::new(env, file).stat(state).await?
            }
            (None, None) => return Ok(()),
            (None, Some(anchor)) if anchor.birth.contradicts(state.birth) => {
                return Err(self.committer.remove(false, self.requests).await);
            }
            (None, Some(anchor)) => {
                let pin =
                    Pin { inode: anchor.inode, epoch: state.epoch, nonce: env.runtime.random() };
                self.committer.untidy = true;
                match env.disk.store().pin(&anchor, &Name::item(file.key, Item::Pin(pin))).await? {
                    Known::Yes(stat) => {
                        (state.pin, state.path) = (Some(pin), anchor.path);
                        stat
                    }
                    // The file has no name left. That fails only the requests that need a pin.
                    Known::No(proof) => {
                        let needs_pin =
                            |query: &Query| query.file == file && query.anchor.is_some();
                        self.requests.answer(needs_pin, Err(proof.nameless()));
                        proposed.progress.removed = true;
                        return Ok(());
                    }
                }
            }
        };
        proposed.progress.removed = stat.links <= 1;
        // An unfinished epoch has left the size anywhere.
        if !self.committer.tip().head.is_finished()
            || std::mem::replace(&mut state.len, stat.size) <= stat.size
        {
            return Ok(());
        }
        proposed.truncate(stat.size);
        if proposed.state.unconfirmed.is_empty() {
            return Ok(());
        }
        // The offsets that were cut off are about to be given to other bytes.
        proposed.work = self.committer.prepare_move(&mut proposed.state).await?;
        let moving = std::mem::replace(proposed, self.committer.propose());
        self.committer.decide(moving.into(), self.requests).await?;
        self.committer.conclude(Progress::default(), self.requests).await?;
        Err(Halt::Retry(Error::new(Errno::AGAIN, "the file keeps being truncated from outside")))
    }

    /// Drops a file that cannot be merged, if it has neither a name nor a handle left. This frees its
    /// space on a full backing.
    async fn drop_if_removed(&mut self) -> bool {
        let mut proposed = self.committer.propose();
        if !MainFile::new(self.env, self.file)
            .stat(&proposed.state)
            .await
            .is_ok_and(|it| it.links <= 1)
        {
            return false;
        }
        // This cut only looks, so it must fence nobody.
        proposed.state.unconfirmed.clear();
        let inputs = self
            .preparer
            .cut(&mut proposed, self.requests.begin_cut(self.file), Terms::default())
            .await;
        inputs.iter().all(|input| input.summary.standing != Standing::Open)
            && matches!(self.committer.remove(true, self.requests).await, Halt::Deposed)
    }
}
