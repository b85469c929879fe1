//! The calls themselves, as they block on the mount.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use rustix::fs::OFlags;

use crate::wire::{self, CHUNK, Call, MOUNT_XATTR, Span};
use crate::{Amount, Error, Group, Mode, Result, Share, View};

pub const COPY_LEN: u64 = 1 << 20;
const LINE_SEARCH: usize = 16 << 10;

/// Says whether the caller has lost interest.
type Cancelled<'a> = &'a dyn Fn() -> bool;

/// An open file, with the view and group that it had when a call was made.
#[derive(Clone, Debug)]
pub struct Handle {
    files: Arc<Files>,
    pub view: Option<View>,
    pub group: Option<Group>,
}

#[derive(Debug)]
struct Files {
    mode: Mode,
    plain: File,
    /// Collective calls change how a descriptor reads and writes, so they have one of their own.
    collective: OnceLock<File>,
}

fn options(mode: Mode) -> OpenOptions {
    let mut options = File::options();
    options.read(mode != Mode::Write).append(mode != Mode::Read);
    // Opening a FIFO by mistake must not wait.
    options.custom_flags(OFlags::NONBLOCK.bits() as i32);
    options
}

fn is_on_mount(path: &Path) -> bool {
    rustix::fs::getxattr(path, MOUNT_XATTR, &mut [0u8; 0][..]).is_ok()
}

fn ask(file: &File, call: &Call) -> Result<Span> {
    Ok(wire::call(file, call)?.unwrap_or_default())
}

/// Comes up short only at the end of the file.
fn read_fully(file: &File, buffer: &mut [u8], offset: u64) -> Result<usize> {
    let mut filled = 0;
    // The kernel refuses a read that ends past this, rather than finding nothing there.
    while filled < buffer.len() && offset.saturating_add(buffer.len() as u64) <= i64::MAX as u64 {
        match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}

/// Writes to a part, which has so much `room` before it must be staged.
fn fill(
    file: &File,
    mut source: impl BufRead,
    room: &mut usize,
    cancelled: Cancelled,
) -> Result<()> {
    loop {
        let bytes = match source.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            bytes => bytes?,
        };
        if cancelled() {
            return Err(Error::Cancelled);
        }
        if bytes.is_empty() {
            return Ok(());
        }
        if *room == 0 {
            ask(file, &Call::Stage)?;
            *room = CHUNK;
        }
        // Not the C library's `write`, which `plait exec` would send to the journal.
        let written =
            rustix::io::write(file, &bytes[..bytes.len().min(*room)]).map_err(io::Error::from)?;
        source.consume(written);
        *room -= written;
    }
}

impl Handle {
    pub fn open(path: &Path, mode: Mode) -> Result<Self> {
        // Nothing is created anywhere else.
        let dir = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        let creates = mode != Mode::Read && (is_on_mount(&dir) || !dir.is_dir());
        let plain = match options(mode).create(creates).open(path) {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && mode != Mode::Read && !creates =>
            {
                return Err(Error::NotOnMount);
            }
            opened => opened?,
        };
        if !plain.metadata()?.is_file() || !is_on_mount(path) {
            return Err(Error::NotOnMount);
        }
        let files = Arc::new(Files { mode, plain, collective: OnceLock::new() });
        Ok(Self { files, view: None, group: None })
    }

    pub fn mode(&self) -> Mode {
        self.files.mode
    }

    pub fn collective(&self) -> Result<&File> {
        let Files { mode, plain, collective } = &*self.files;
        if let Some(file) = collective.get() {
            return Ok(file);
        }
        let file = options(*mode).open(format!("/proc/self/fd/{}", plain.as_raw_fd()))?;
        Ok(collective.get_or_init(|| file))
    }

    pub fn group(&self) -> Result<Group> {
        self.group.clone().map_or_else(Group::from_env, Ok)
    }

    pub fn write_shared(&self, bytes: &[u8]) -> Result<()> {
        Ok((&self.files.plain).write_all(bytes)?)
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.files.plain.sync_data()?)
    }

    pub fn position(&self) -> Result<u64> {
        Ok(ask(&self.files.plain, &Call::Position)?.start)
    }

    pub fn seek(&self, offset: u64) -> Result<()> {
        ask(&self.files.plain, &Call::Seek(offset)).map(drop)
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.read_through(&self.files.plain, buffer, offset)
    }

    pub fn read_at_all(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let file = self.collective()?;
        ask(file, &Call::Collect)?;
        self.read_through(file, buffer, offset)
    }

    fn read_through(&self, file: &File, buffer: &mut [u8], offset: u64) -> Result<usize> {
        match self.view {
            Some(view) => view.read(buffer, offset, |buffer, at| read_fully(file, buffer, at)),
            None => read_fully(file, buffer, offset),
        }
    }

    fn copy(&self, range: Range<u64>, era: Option<u32>, output: &mut impl Write) -> Result<()> {
        let mut buffer = vec![0; (range.end - range.start).min(COPY_LEN) as usize];
        for at in range.clone().step_by(COPY_LEN as usize) {
            let piece = &mut buffer[..(range.end - at).min(COPY_LEN) as usize];
            if self.read_at(piece, at)? < piece.len() {
                let message = "the file was truncated while it was being read";
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message).into());
            }
            if let Some(era) = era {
                ask(&self.files.plain, &Call::Check(era))?;
            }
            output.write_all(piece)?;
        }
        Ok(())
    }

    fn check_view(&self, by_bytes: bool) -> Result<()> {
        if self.view.is_some() && !by_bytes {
            return Err(Error::Invalid("a view is read by bytes, not by lines or records".into()));
        }
        Ok(())
    }

    pub fn read_shared(&self, amount: Amount, output: &mut impl Write) -> Result<u64> {
        self.check_view(matches!(amount, Amount::Bytes(_)))?;
        let (call, mut buffer) = (Call::Take { amount, view: self.view }, [0; _]);
        let (taken, bytes) =
            wire::call_for_bytes(&self.files.plain, &call, &mut buffer)?.unwrap_or_default();
        match taken.era {
            None => output.write_all(&bytes[..(taken.end - taken.start) as usize])?,
            era => self.copy(taken.start..taken.end, era, output)?,
        }
        Ok(taken.count)
    }

    pub fn write_ordered(&self, part: impl BufRead) -> Result<()> {
        let (group, file) = (self.group()?, self.collective()?);
        ask(&self.files.plain, &Call::Seal)?;
        ask(file, &Call::Begin)?;
        self.offer(group, [part], &|| false).map(drop)
    }

    /// Offers the parts of several rounds in a row. Gives how many of the first have landed: one or more.
    pub fn write_run(&self, group: Group, run: &[&[u8]], cancelled: Cancelled) -> Result<usize> {
        let file = self.collective()?;
        ask(&self.files.plain, &Call::Seal)?;
        if let [part] = run {
            ask(file, &Call::Begin)?;
            return self.offer(group, [*part], cancelled).map(|_| 1);
        }
        wire::begin_run(file, run)?;
        let Span { count, .. } =
            if run.iter().map(|part| part.len() as u64).sum::<u64>() <= COPY_LEN {
                self.offer(group, [&run.concat()[..]], cancelled)?
            } else {
                self.offer(group, run.iter().copied(), cancelled)?
            };
        if !(1..=run.len() as u64).contains(&count) {
            return Err(Error::Uncertain(format!("plaitd counts {count} of {} rounds", run.len())));
        }
        Ok(count as usize)
    }

    /// Fills what has been begun from each source in turn, and waits for its round.
    fn offer(
        &self,
        group: Group,
        sources: impl IntoIterator<Item = impl BufRead>,
        cancelled: Cancelled,
    ) -> Result<Span> {
        let (file, mut room) = (self.collective()?, CHUNK);
        let filled = sources.into_iter().try_for_each(|it| fill(file, it, &mut room, cancelled));
        filled.inspect_err(|_| drop(wire::call(file, &Call::Cancel)))?;
        self.attend(Call::Write(group), cancelled)
    }

    pub fn read_ordered(
        &self,
        share: Share,
        output: &mut impl Write,
        cancelled: &AtomicBool,
    ) -> Result<u64> {
        self.check_view(share != Share::Even)?;
        let group = self.group()?;
        let (task, tasks) = (group.task(), group.tasks());
        let Span { mut start, mut end, era, .. } = self
            .attend(Call::Read { group, share, view: self.view }, &|| {
                cancelled.load(Ordering::Relaxed)
            })?;
        if share == Share::Even {
            let even = |task: u32| (u128::from(end) * u128::from(task) / u128::from(tasks)) as u64;
            (start, end) =
                (self.line_start(even(task), end)?, self.line_start(even(task + 1), end)?);
        }
        self.copy(start..end.max(start), era, output).map(|()| end.saturating_sub(start))
    }

    /// The first offset from `offset` on at which a line starts, or else `len`.
    fn line_start(&self, offset: u64, len: u64) -> Result<u64> {
        let Some(before) = offset.checked_sub(1) else { return Ok(0) };
        let mut buffer = [0; LINE_SEARCH];
        for at in (before..len).step_by(LINE_SEARCH) {
            let found =
                self.read_at(&mut buffer[..(len - at).min(LINE_SEARCH as u64) as usize], at)?;
            if let Some(newline) = buffer[..found].iter().position(|byte| *byte == b'\n') {
                return Ok(at + newline as u64 + 1);
            }
        }
        Ok(len)
    }

    /// Joins a round, and waits for its end.
    fn attend(&self, mut call: Call, cancelled: Cancelled) -> Result<Span> {
        loop {
            if let Some(span) = wire::call(self.collective()?, &call)? {
                return Ok(span);
            }
            call = if cancelled() { Call::Cancel } else { Call::Wait };
        }
    }
}
