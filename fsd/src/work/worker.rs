//! One worker's loop: report what has ended, bid for more, and start what it has won.

use std::fs::File;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

use super::book::Book;
use super::commands::Commands;
use super::ledger::{Event, Reader, Turn, Writer};
use super::queue::Queue;
use super::{Work, summary};
use crate::cli::{cannot_run, exit, warn};

/// The pauses between looks at the ledger, while others hold all that is left.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const WIDEST_CHOICE: usize = 1 << 16;

pub struct Worker<'a> {
    work: &'a Work,
    queue: Queue,
    book: Book,
    reader: Reader,
    writer: Writer,
    commands: Commands,
    /// A directory on each mount whose appends must be durable before a line is done.
    mounts: Vec<File>,
    /// Bids go to random lines among so many more than are wanted. It grows when workers collide.
    spread: usize,
    looked: Instant,
    progress: ProgressBar,
    /// The status of an error after which nothing more is started, while running commands may finish.
    fault: Option<ExitCode>,
}

impl<'a> Worker<'a> {
    pub fn new(work: &'a Work, mounts: Vec<File>) -> Result<Self> {
        let (mut queue, mut book) = (Queue::at(&work.queue), Book::new(work.tries));
        book.set_lines(queue.read_if_changed()?.unwrap_or_default());
        let writer = Writer::open(&work.ledger())?;
        let style = indicatif::ProgressStyle::with_template("{bar:30} {wide_msg}");
        Ok(Self {
            work,
            queue,
            book,
            reader: Reader::open(&work.ledger())?,
            writer,
            commands: Commands::of(work.command.clone())?,
            mounts,
            spread: 0,
            fault: None,
            looked: Instant::now(),
            progress: ProgressBar::new(0).with_style(style.expect("the template is valid")),
        })
    }

    pub fn run(mut self) -> Result<ExitCode> {
        self.look()?;
        if self.is_over() && self.book.counts().done > 0 {
            let ledger = self.work.ledger();
            warn(format!("nothing was left to run; to start again, remove {ledger:?}"));
        }
        // On a thread of its own, since an append does not wait for a slow backing and a sync does.
        let (writer, beat) = (self.writer.clone(), self.work.lease / 3);
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(beat);
                // The loop below meets the same error, and reports it.
                let _ = writer.append(Event::Alive);
            }
        });
        let mut pause = Duration::ZERO;
        while !self.is_over() {
            let ended = self.commands.wait(pause)?;
            self.report(&ended)?;
            let bids = self.bid()?;
            if bids + ended.len() > 0 {
                self.writer.sync()?;
            } else if self.free() == 0 && self.progress.is_hidden() {
                pause = LONGEST_PAUSE;
                continue;
            }
            let won = self.look_for(bids)?;
            self.start(&won)?;
            pause = match bids + ended.len() {
                _ if won.len() < bids => Duration::ZERO,
                0 => (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE),
                _ => FIRST_PAUSE,
            };
        }
        self.progress.finish_and_clear();
        Ok(self.conclude())
    }

    fn is_over(&self) -> bool {
        let counts = self.book.counts();
        self.commands.is_empty() && (self.is_leaving() || counts.waiting + counts.running == 0)
    }

    fn is_leaving(&self) -> bool {
        self.commands.stopped_by.is_some() || self.fault.is_some()
    }

    fn free(&self) -> usize {
        let slots = if self.is_leaving() { 0 } else { self.work.jobs.into() };
        usize::saturating_sub(slots, self.commands.running())
    }

    fn report(&mut self, ended: &[(Turn, ExitStatus)]) -> Result<()> {
        if ended.iter().any(|(_, status)| status.success()) {
            let synced = self.mounts.iter().try_for_each(File::sync_all);
            synced
                .context(|| "cannot make a command's appends durable, so its line is not done")?;
        }
        for &(turn, status) in ended {
            let event = match self.book.line(turn.line) {
                // A command that is asked to stop may well save its state and exit with 0.
                _ if self.commands.stopped_by.is_some() => Event::Dropped { turn },
                _ if status.success() => Event::Done { turn },
                None => Event::Dropped { turn },
                Some((line, failures)) => {
                    let (number, tries, most) = (line.number, failures + 1, self.work.tries);
                    let text = format!("line {number} failed, try {tries} of {most}: {status}");
                    self.progress.suspend(|| warn(text));
                    Event::Failed { turn, how: status.to_string(), last: tries >= most }
                }
            };
            self.writer.append(event)?;
        }
        Ok(())
    }

    /// Gives the number of bids.
    fn bid(&mut self) -> Result<usize> {
        let (wanted, me) = (self.free(), &self.writer.worker);
        let orphans = self.book.orphans(|name, it| name != me && it.silence > it.lease);
        // They come last, since one of them may be what killed its worker.
        let mut choice: Vec<_> =
            self.book.waiting().chain(orphans).take(wanted + self.spread).collect();
        if choice.len() > wanted {
            fastrand::shuffle(&mut choice);
            choice.truncate(wanted);
        }
        let lease_ms = self.work.lease.as_millis() as u64;
        for line in &choice {
            self.writer.append(Event::Run { turn: self.book.next_turn(*line), lease_ms })?;
        }
        Ok(choice.len())
    }

    /// Reads the news, among which are so many bids of this worker, and gives those that have won.
    fn look_for(&mut self, bids: usize) -> Result<Vec<Turn>> {
        let (seen, won) = self.look()?;
        if seen != bids {
            let ledger = self.work.ledger();
            let cause = "was it edited, or does a file rule hold its lines back?";
            let message = format!("{ledger:?} lacks what was just synced to it; {cause}");
            return Err(Error::new(Errno::IO, message));
        }
        if won.len() < bids {
            self.spread = ((self.spread + bids) * 2).min(WIDEST_CHOICE);
        } else if bids > 0 {
            self.spread -= self.spread.div_ceil(8);
        }
        Ok(won)
    }

    fn look(&mut self) -> Result<(usize, Vec<Turn>)> {
        // A longer gap means that this worker was busy, suspended or stalled, and perhaps the others too.
        let gap = std::mem::replace(&mut self.looked, Instant::now()).elapsed();
        self.book.watched(gap.min(LONGEST_PAUSE).min(self.work.lease / 3));
        let (mut bids, mut won) = (0, Vec::new());
        self.reader.catch_up(|entry| {
            let mine = entry.worker == self.writer.worker;
            bids += usize::from(mine && matches!(entry.event, Event::Run { .. }));
            won.extend(self.book.apply(entry).filter(|_| mine));
        })?;
        if self.book.counts().waiting == 0 && !self.is_leaving() {
            match self.queue.read_if_changed() {
                Ok(lines) => lines.into_iter().for_each(|lines| self.book.set_lines(lines)),
                Err(error) => self.fault = Some(exit(Err(error), 2)),
            }
        }
        let counts = self.book.counts();
        let ended = counts.done + counts.failed;
        self.progress.set_length((ended + counts.running + counts.waiting) as u64);
        self.progress.set_position(ended as u64);
        self.progress.set_message(summary(counts));
        Ok((bids, won))
    }

    /// A command that cannot start says nothing of its line, so those not started are given back.
    fn start(&mut self, won: &[Turn]) -> Result<()> {
        for &turn in won {
            self.commands.listen(Duration::ZERO);
            let line = self.book.line(turn.line).filter(|_| !self.is_leaving());
            match line.map(|(line, _)| self.commands.start(turn, &line.text)) {
                Some(Ok(())) => continue,
                Some(Err(error)) => self.fault = Some(cannot_run(error)),
                None => {}
            }
            self.writer.append(Event::Dropped { turn })?;
        }
        Ok(())
    }

    fn conclude(&self) -> ExitCode {
        const LISTED: usize = 20;
        let counts = self.book.counts();
        if let Some(status) = self.fault {
            return status;
        }
        if let Some(signal) = self.commands.stopped_by {
            warn(format!("stopped with {}; the same command goes on from here", summary(counts)));
            return ExitCode::from(128 + signal.as_raw() as u8);
        }
        if let Some(number) = self.queue.unfinished {
            warn(format!("line {number} was not run, since it was added with no newline yet"));
        }
        for it in self.book.failures().take(LISTED) {
            warn(format!("gave up line {} after {} tries: {:?}", it.line, it.tries, it.text));
        }
        if counts.failed == 0 {
            return ExitCode::SUCCESS;
        }
        warn(format!("{}; --status lists them, and more --tries runs them again", summary(counts)));
        ExitCode::FAILURE
    }
}
