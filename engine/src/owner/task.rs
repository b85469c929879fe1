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
use crate::store::{Anchor, Known, Op};
use crate::wire::{Answer, Ask, Job, Purpose, Request, Terms};
use crate::{Error, File, FileKey, Result, Stamp, access};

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
        match Box::pin(load(env, key, &requests)).await {
            Ok(Some(loaded)) => {
                let file = loaded.0.file;
                requests.answer(|query| query.file != file, Ok(Answer::NotOwner));
                let preparer = Preparer::new(env.clone(), file);
                let committer = Committer::new(env.clone(), requests, loaded);
                Owner { common: &common, env, file, preparer, committer, deserted: false }
                    .serve()
                    .await;
            }
            Ok(None) => {}
            Err(error) => requests.answer(|_| true, Err(error)),
        }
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
    preparer: Preparer,
    committer: Committer,
    /// Nothing keeps the file active any more: the next epoch should put it to rest.
    deserted: bool,
}

impl Owner<'_> {
    async fn serve(&mut self) {
        let (env, changed) = (self.env, self.committer.requests.mailbox.changed.clone());
        let (runtime, mut failures, mut damage) = (&env.runtime, 0, 0);
        loop {
            self.committer.admit();
            let (idle, tip) = (self.committer.requests.is_empty(), &self.committer.tip);
            if self.committer.requests.outdate(tip) || (idle && tip.head.owner() != Some(env.me)) {
                return;
            }
            let chores = !self.committer.is_finished() || self.deserted || runtime.is_leaving();
            if idle && !chores {
                changed.wait().await;
                continue;
            }
            if !chores && !self.committer.requests.are_urgent() && self.pace().await {
                continue;
            }

            let turn = self.common.turns.acquire(1).await;
            // Large futures are boxed: most files' owners are only waiting.
            let outcome = Box::pin(self.take_turn()).await;
            drop(turn);
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            let damaged = matches!(&outcome, Err(Halt::Failed(error)) if error.is_damage());
            damage = if damaged { damage + 1 } else { 0 };
            if matches!(&outcome, Err(Halt::Retry(error)) if error.is_no_space()) {
                self.preparer.note_room(false);
            }
            let head = self.committer.tip.head;
            let failed = matches!(outcome, Err(Halt::Retry(_) | Halt::Failed(_)));
            let deposed = failed && matches!(self.committer.verify().await, Err(Halt::Deposed));
            match if deposed { Err(Halt::Deposed) } else { outcome } {
                Ok(()) => {}
                Err(Halt::Deposed) => {
                    let restored = Box::pin(restore(env, &self.committer)).await;
                    return restored.unwrap_or_else(|error| env.report.error(&error));
                }
                Err(Halt::Retry(_)) if failures <= QUIET_RETRIES => {
                    runtime.sleep(backoff(failures) / 4).await
                }
                Err(Halt::Failed(error)) if damage > DAMAGE_TRIES => {
                    let given_up = Box::pin(give_up(env, self.file.key, head, &error)).await;
                    return given_up.unwrap_or_else(|error| self.committer.requests.fail(&error));
                }
                Err(_) if damage > 0 => runtime.sleep(DAMAGE_PAUSE).await,
                Err(Halt::Failed(error) | Halt::Retry(error)) => {
                    if error.is_no_space() && Box::pin(self.drop_if_removed()).await {
                        return;
                    }
                    self.committer.requests.fail(&error);
                    if runtime.is_leaving() {
                        return;
                    }
                    if self.committer.requests.mailbox.is_empty() {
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
        let due = slot.max(self.committer.requests.last_cut + settings.interval / 2);
        while self.committer.requests.wait_until(due).await {
            self.committer.admit();
            if self.committer.requests.are_urgent() || runtime.is_leaving() {
                return true;
            }
        }
        false
    }

    async fn take_turn(&mut self) -> Result<(), Halt> {
        if !self.committer.is_finished() {
            match self.committer.conclude(Progress::default()).await {
                Err(Halt::Failed(error)) if !error.is_damage() && self.can_truncate_instead() => {}
                finished => return finished,
            }
        }
        let mut proposed = self.committer.propose();
        let query = self.committer.requests.next_edit(self.file);
        let edit = query.and_then(|query| Some((query.from, query.edit()?, query.job.clone())));
        if edit.as_ref().is_some_and(|(_, id, _)| proposed.state.edits.contains(id)) {
            return self.committer.confirm(proposed.progress).await;
        }
        self.inspect(&mut proposed).await?;
        let Some((asker, id, job)) = edit else { return self.merge(proposed).await };
        // With no pin the file has no member, and only the rank that wants an edit can pin it.
        let staged = match (job, proposed.state.pin) {
            (Job::Round(_, parts), Some(_)) => self
                .preparer
                .round(proposed, id, &parts)
                .await
                .map_err(|it| Ok(Answer::Refused(it))),
            (Job::Round(..), None) => Err(Ok(Answer::Gone)),
            (Job::Edit { truncates_to, unmerged: Some(cause), .. }, Some(_))
                if truncates_to > Some(proposed.state.len) =>
            {
                Err(Ok(Answer::Refused(cause)))
            }
            (_, Some(_)) => {
                let (around, halves) =
                    ((self.env, &self.common.found), (&self.preparer, &mut self.committer));
                let staged = edits::stage(around, halves, proposed, (asker, id)).await?;
                staged.inspect(|staged| self.deserted = !staged.proposed.attended)
            }
            (_, None) => Err(Ok(Answer::NotOwner)),
        };
        let asked = |query: &Query| query.edit() == Some(id);
        let staged = match staged {
            Ok(staged) => staged,
            Err(Err(cause)) => return self.committer.refuse(asked, cause).await,
            Err(answer) => {
                self.committer.requests.answer(asked, answer);
                return Ok(());
            }
        };
        let progress = staged.proposed.progress;
        self.committer.decide(staged).await?;
        self.committer.conclude(progress).await
    }

    /// Whether a waiting truncation makes the head's unfinished write pointless. On a full backing
    /// that is the only way forward.
    fn can_truncate_instead(&self) -> bool {
        let Frame { work, state, .. } = &self.committer.tip.frame;
        match self.committer.requests.next_edit(self.file).map(|query| &query.job) {
            Some(Job::Edit { id, truncates_to: Some(len), .. }) => {
                self.committer.is_durable() && !state.edits.contains(id) && work.is_cut_off_at(*len)
            }
            _ => false,
        }
    }

    /// Appends what the members have. Under a backlog, each epoch is prepared while the last is written.
    async fn merge(&mut self, proposed: Proposed) -> Result<(), Halt> {
        if self.env.runtime.is_leaving() && self.committer.requests.is_empty() {
            return self.rest(proposed).await;
        }
        // With no pin there can be no member. A rank that wants to join will pin the file itself.
        if proposed.state.pin.is_none() {
            let joins = |it: &Query| matches!(it.asks(), Some(Ask::Join(s)) if s.rank == it.from);
            self.committer.requests.answer(joins, Ok(Answer::NotOwner));
        }
        // A rank that has been away must not seal held lines for a request that is long over.
        if self.committer.requests.iter().any(|it| it.asks() == Some(Ask::Barrier(Purpose::Edit))) {
            self.committer.verify().await?;
        }
        let wishes = self.committer.requests.begin_cut(self.file);
        let mut staged = self.preparer.append(proposed, wishes).await?;
        if staged.builders.is_empty() {
            if !staged.proposed.attended {
                return self.rest(staged.proposed).await;
            }
            if !self.committer.is_worth_deciding(&staged.proposed) {
                return self.committer.confirm(staged.proposed.progress).await;
            }
        }
        for count in 1.. {
            let Proposed { progress, partial, attended, .. } = staged.proposed;
            let appends = !staged.builders.is_empty();
            let added =
                staged.proposed.state.len.saturating_sub(self.committer.tip.frame.state.len);
            self.deserted = !attended;
            self.committer.decide(staged).await?;
            if appends {
                self.preparer.note_room(true);
            }
            self.committer.admit();
            let busy = (partial || (appends && added >= self.env.settings.block))
                && count < MAX_PIPELINED
                && self.committer.requests.next_edit(self.file).is_none();
            let next = OptionFuture::from(busy.then(|| {
                // It supposes that the head's writers all confirm.
                let mut next = Proposed::after(&self.committer.tip.frame.state, &[]);
                next.progress.removed = progress.removed;
                self.preparer.append(next, self.committer.requests.begin_cut(self.file))
            }));
            let (finished, next) = join(self.committer.conclude(progress), next).await;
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
        let rested = self.committer.rest(proposed).await;
        self.deserted = rested.is_err();
        rested
    }

    /// Whether an epoch that was staged early can follow the head as it now is.
    async fn still_fits(&self, next: &Staged) -> bool {
        let state = &self.committer.tip.frame.state;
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
            let cause = Error::new(Errno::STALE, "the file has moved to a fresh inode");
            self.committer.refuse(moved, cause).await?;
        }
        let anchor: Option<Anchor> =
            self.committer.requests.iter().find_map(|query| query.anchor.clone());
        let stat = match (state.pin, anchor) {
            (Some(_), anchor) => {
                if let Some(anchor) = anchor.filter(|anchor| anchor.inode == state.inode) {
                    state.path = anchor.path;
                }
                MainFile::new(env, file).stat(state).await?
            }
            (None, None) => return Ok(()),
            (None, Some(anchor)) if anchor.birth.contradicts(state.birth) => {
                return Err(self.committer.remove(false).await);
            }
            (None, Some(anchor)) => {
                let pin =
                    Pin { inode: anchor.inode, epoch: state.epoch, nonce: env.runtime.random() };
                self.committer.untidy = true;
                let name = Name::item(file.key, Item::Pin(pin));
                match env.disk.store().pin(&anchor, &name).await? {
                    Known::Yes(stat) => {
                        // A crash may keep a later rename of the head, and yet lose the link.
                        env.disk.run(Op::SyncName(name)).await?;
                        (state.pin, state.path) = (Some(pin), anchor.path);
                        stat
                    }
                    // The file has no name left. That fails only the requests that need a pin.
                    Known::No(proof) => {
                        let needs_pin =
                            |query: &Query| query.file == file && query.anchor.is_some();
                        self.committer.refuse(needs_pin, proof.nameless()).await?;
                        proposed.progress.removed = true;
                        return Ok(());
                    }
                }
            }
        };
        proposed.progress.removed = stat.links <= 1;
        // An unfinished epoch has left the size anywhere.
        if !self.committer.tip.head.is_finished()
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
        self.committer.decide(moving.into()).await?;
        self.committer.conclude(Progress::default()).await?;
        Err(Halt::Retry(Error::new(Errno::AGAIN, "the file keeps being truncated from outside")))
    }

    /// Frees the space of a file that there is no room to merge, if it has neither a name nor a writer left.
    async fn drop_if_removed(&mut self) -> bool {
        let mut proposed = self.committer.propose();
        let main = MainFile::new(self.env, self.file);
        if !main.stat(&proposed.state).await.is_ok_and(|stat| stat.links <= 1) {
            return false;
        }
        // This cut only looks, so it must fence nobody.
        proposed.state.unconfirmed.clear();
        let wishes = self.committer.requests.begin_cut(self.file);
        let inputs = self.preparer.cut(&mut proposed, wishes, Terms::default()).await;
        inputs.iter().all(|input| input.summary.standing != Standing::Open)
            && main.set_date(&proposed.state, access::DROPPED).await.is_ok()
            && matches!(self.committer.remove(true).await, Halt::Deposed)
    }
}
