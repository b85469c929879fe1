//! Descriptors through which the preloaded library serves an MPI task.

use std::time::Instant;

use plaitfs::cli::invalid;
use plaitfs_config::Records;
use plaitfs_engine::format::Writer;
use plaitfs_engine::journal::{Append, Refusal};
use plaitfs_engine::{Result, Stamp};
use rustix::io::Errno;

use super::{Appender, Appends};
use crate::fs::Caller;
use crate::fs::waits::{POLL, for_a_program};

impl Appender {
    pub(super) fn task(&self) -> Option<u32> {
        self.task.get().and_then(|(writer, _)| writer.task)
    }

    /// MPI's writes are never held back, whatever the file is called.
    pub(super) fn records(&self) -> Records {
        self.task().map_or(self.records, |_| Records::Writes)
    }

    pub(super) fn attribute(&self, writer: Writer) -> Writer {
        Writer { task: self.task().or(writer.task), ..writer }
    }
}

impl Appends {
    fn times_late(&self, handle: &Appender) -> u64 {
        handle.stream().map_or(0, |(_, stream)| self.journal.times_late(stream))
    }

    pub fn serve_task(&self, caller: &Caller, handle: &Appender, task: u32) {
        handle.task.get_or_init(|| {
            (Writer { task: Some(task), ..caller.identify() }, self.times_late(handle))
        });
    }

    pub fn late_since_task(&self, handle: &Appender) -> u64 {
        handle.task.get().map_or(0, |(_, before)| self.times_late(handle).saturating_sub(*before))
    }

    /// Appends `bytes` as records of these tasks, processes and lengths, which the caller has gathered.
    pub fn append_rows(
        &self,
        caller: &Caller,
        handle: &Appender,
        (rows, mut bytes): (&[(u32, u32, usize)], &[u8]),
    ) -> Result<()> {
        let ((_, stream), &(gatherer, _)) =
            handle.stream().zip(handle.task.get()).ok_or(Errno::BADF)?;
        let since = Instant::now();
        self.call_has_returned(caller, &handle.node);
        for &(task, pid, len) in rows {
            let row = bytes.split_off(..len).ok_or_else(|| invalid("the rows are too long"))?;
            let writer = Writer { pid, task: Some(task), ..gatherer };
            loop {
                let date = self.calendar().now();
                let mut append = Append { date, ..Append::whole(writer, Stamp::now(), row) };
                match self.journal.append(stream, &mut append) {
                    Ok(()) => break,
                    Err(Refusal::Full) => self.journal.wait_for_room(POLL),
                    Err(Refusal::Failed(error)) => return Err(for_a_program(error)),
                    Err(Refusal::Stale | Refusal::Stretched) => return Err(Errno::STALE.into()),
                }
                self.waits.go_on(caller, since)?;
            }
        }
        handle.watch.appended();
        Ok(())
    }
}
