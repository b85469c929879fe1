//! The few words by which one task can stop the others' appends, with no help from their programs.
//!
//! They are in an MPI window. An append touches only its task's own, after one visit to the first task's.

use core::ffi::c_int;
use core::sync::atomic::AtomicI64;
use core::sync::atomic::Ordering::{Release, SeqCst};

use super::library::{Family, Result, mpi};
use crate::shim::sys::sched_yield;

/// The first task's: how far a stop has come, and from then on the shared pointer, in bytes.
const STATE: usize = 0;
const POINTER: usize = 1;
/// Each task's: whether it must stop; and twice the bytes that it has appended, plus one while it is at that.
const STOP: usize = 2;
const WORK: usize = 3;
type Cells = [AtomicI64; 4];

/// The values of `STATE`, which only rises.
const APPENDING: i64 = 1;
const STOPPING: i64 = 2;
const STOPPED: i64 = 3;

pub struct Board {
    family: Family,
    /// A copy of the file's communicator.
    pub comm: usize,
    pub rank: c_int,
    pub size: c_int,
    /// A lone task needs none.
    window: Option<(usize, *const Cells)>,
    lone: Cells,
    /// This task has said that it appends.
    announced: bool,
}

impl Board {
    /// Collective. None if any task can have no window.
    pub fn new(family: Family, of: usize) -> Option<Self> {
        let (mut comm, mut rank, mut size) = (0, 0, 0);
        mpi!(Comm_dup(of, &raw mut comm)).ok()?;
        let _ = mpi!(Comm_set_errhandler(comm, family.errors_return));
        let _ = mpi!(Comm_rank(comm, &raw mut rank)).and(mpi!(Comm_size(comm, &raw mut size)));
        let (window, lone, announced) = Default::default();
        let mut board = Self { family, comm, rank, size, window, lone, announced };
        let failed = size > 1 && board.open_window().is_err();
        if board.reduce(family.max, [failed.into()]) == Ok([0]) {
            return Some(board);
        }
        // A window that only some have cannot be freed.
        let _ = mpi!(Comm_free(&raw mut comm));
        None
    }

    fn open_window(&mut self) -> Result {
        let (mut window, mut cells) = (0, core::ptr::null::<Cells>());
        let (len, info) = (size_of::<Cells>(), self.family.info_null);
        mpi!(Win_allocate(
            len,
            size_of::<i64>(),
            info,
            self.comm,
            &raw mut cells,
            &raw mut window
        ))?;
        self.window = Some((window, cells));
        mpi!(Win_set_errhandler(window, self.family.errors_return))?;
        mpi!(Win_lock_all(0, window))
    }

    /// Collective.
    pub fn close(mut self) {
        if let Some((mut window, _)) = self.window {
            let _ = mpi!(Win_unlock_all(window)).and(mpi!(Win_free(&raw mut window)));
        }
        let _ = mpi!(Comm_free(&raw mut self.comm));
    }

    /// Collective.
    pub fn reduce<const N: usize>(&self, op: usize, own: [i64; N]) -> Result<[i64; N]> {
        let mut all = [0; N];
        mpi!(Allreduce(own.as_ptr(), all.as_mut_ptr(), N, self.family.int64, op, self.comm))
            .map(|()| all)
    }

    fn own(&self) -> &Cells {
        // SAFETY: the window's memory is aligned, and lasts until `close`.
        self.window.map_or(&self.lone, |(_, cells)| unsafe { &*cells })
    }

    /// Gives the cell's value before.
    fn fetch(&self, (rank, cell): (c_int, usize), op: usize, operand: i64) -> Result<i64> {
        let Some((window, _)) = self.window else {
            let cell = &self.lone[cell];
            let is_sum = op == self.family.sum;
            return Ok(if is_sum {
                cell.fetch_add(operand, SeqCst)
            } else {
                cell.fetch_max(operand, SeqCst)
            });
        };
        let (mut before, kind) = (0_i64, self.family.int64);
        mpi!(Fetch_and_op(&raw const operand, &raw mut before, kind, rank, cell, op, window))?;
        mpi!(Win_flush(rank, window)).map(|()| before)
    }

    fn wait(&self, cell: (c_int, usize), until: fn(i64) -> bool) -> Result<i64> {
        loop {
            let value = self.fetch(cell, self.family.no_op, 0)?;
            if until(value) {
                return Ok(value);
            }
            // Some libraries serve other tasks' operations only within such a call.
            let mut found: c_int = 0;
            mpi!(Iprobe(self.rank, 0, self.comm, &raw mut found, self.family.status_ignore))?;
            sched_yield();
        }
    }

    /// Only between two collective calls, while no task uses the board.
    pub fn reset(&mut self) -> Result {
        self.own().iter().for_each(|cell| cell.store(0, SeqCst));
        self.announced = false;
        self.window.map_or(Ok(()), |(window, _)| mpi!(Win_sync(window)))
    }

    /// What this task has appended since the reset.
    pub fn appended(&self) -> i64 {
        self.own()[WORK].load(SeqCst) >> 1
    }

    /// Runs a job that gives the bytes which it has appended. If appends were stopped, says so instead.
    #[inline]
    pub fn unless_stopped(&mut self, job: impl FnOnce() -> u64) -> Result<bool> {
        if !self.announced {
            self.announced = self.fetch((0, STATE), self.family.max, APPENDING)? < STOPPING;
        }
        let cells = self.own();
        let before = cells[WORK].fetch_or(1, SeqCst);
        let goes_on = self.announced && cells[STOP].load(SeqCst) == 0;
        let added = if goes_on { job() } else { 0 };
        cells[WORK].store(before + 2 * added as i64, Release);
        if !goes_on {
            self.wait((0, STATE), |state| state == STOPPED)?;
        }
        Ok(goes_on)
    }

    /// Ends every task's appends, and starts the pointer after them. `start` is where they began.
    pub fn stop(&self, start: u64) -> Result {
        let (Family { max, sum, .. }, mut end) = (self.family, start as i64);
        match self.fetch((0, STATE), max, STOPPING)? {
            STOPPING.. => return self.wait((0, STATE), |state| state == STOPPED).map(drop),
            APPENDING => {
                for rank in 0..self.size {
                    self.fetch((rank, STOP), max, 1)?;
                    end += self.wait((rank, WORK), |work| work & 1 == 0)? >> 1;
                }
            }
            _ => {}
        }
        self.fetch((0, POINTER), sum, end)?;
        self.fetch((0, STATE), max, STOPPED).map(drop)
    }

    /// After a stop: moves the pointer, and gives where it was.
    pub fn advance(&self, len: u64) -> Result<u64> {
        self.fetch((0, POINTER), self.family.sum, len as i64).map(|before| before as u64)
    }
}
