//! `MPI_File_write_ordered`. The first task gathers small parts and appends them for all, which needs no
//! clock. Larger ones are appended by their own tasks, in turn.

use core::ffi::c_int;

use super::file::{Data, File, Keeper};
use super::library::{Result, mpi};
use super::sys::Buffer;
use crate::shim::sys::getpid;

const SMALL: usize = 496;
/// In place of a length: the part is the library's.
const NO_APPEND: i64 = -1;

#[repr(C)]
struct Offer {
    len: i64,
    task: c_int,
    pid: c_int,
    bytes: [u8; SMALL],
}

/// What the first task tells the others, beside the round's length.
const APPENDED: i64 = 0;
const IN_TURN: i64 = 1;
const BY_LIBRARY: i64 = 2;
const FAILED: i64 = 3;

/// Collective. Gives the bytes of this task's part, or None if the round is the library's to write.
pub fn write(file: &mut File, data: Data) -> Result<Option<u64>> {
    if file.keeper == Keeper::Library {
        return Ok(None);
    }
    let appends = file.keeper == Keeper::End;
    let offered = file.with_bytes(data, |file, part| take_part(file, appends.then_some(part)));
    let written = offered.unwrap_or_else(|| take_part(file, None))?;
    if written.is_none() {
        file.hand_over()?;
    }
    Ok(written)
}

fn take_part(file: &mut File, part: Option<&[u8]>) -> Result<Option<u64>> {
    let (len, task) = (part.map_or(NO_APPEND, |it| it.len() as i64), file.appender.task);
    let mut offer = Offer { len, task, pid: getpid(), bytes: [0; SMALL] };
    let part = part.unwrap_or_default();
    offer.bytes.iter_mut().zip(part).for_each(|(place, byte)| *place = *byte);

    let (comm, byte, each) = (file.board.comm, file.family.byte, size_of::<Offer>());
    let count = if file.board.rank == 0 { file.board.size as usize } else { 0 };
    let mut room = Buffer::new(count * each).unwrap_or_else(|| crate::shim::sys::abort());
    let offers = room.bytes().as_mut_ptr().cast::<Offer>();
    mpi!(Gather(&raw const offer, each, byte, offers, each, byte, 0, comm))
        .map_err(|it| file.raise(it))?;
    // SAFETY: the buffer is aligned for anything, and any bytes are an offer.
    let (mut verdict, failure) =
        decide(file, unsafe { core::slice::from_raw_parts(offers, count) });
    mpi!(Bcast(verdict.as_mut_ptr(), 2, file.family.int64, 0, comm))
        .map_err(|it| file.raise(it))?;

    match verdict[0] {
        APPENDED => file.behind |= file.board.rank != 0 && verdict[1] > 0,
        IN_TURN => in_turn(file, part)?,
        BY_LIBRARY => return Ok(None),
        _ => {
            return Err(
                failure.map_or_else(|| file.raise(file.family.error_io), |it| file.failed(it))
            );
        }
    }
    file.start += verdict[1] as u64;
    Ok(Some(part.len() as u64))
}

fn decide(file: &mut File, offers: &[Offer]) -> ([i64; 2], Option<c_int>) {
    let total = offers.iter().map(|offer| offer.len).sum();
    if offers.iter().any(|offer| offer.len == NO_APPEND) {
        return ([BY_LIBRARY, 0], None);
    } else if offers.iter().any(|offer| offer.len > SMALL as i64) {
        return ([IN_TURN, total], None);
    }
    let rows = offers.iter().map(|it| (it.task, it.pid, &it.bytes[..it.len as usize]));
    let failure = file.appender.append_rows(rows).err();
    ([if failure.is_some() { FAILED } else { APPENDED }, total], failure)
}

/// Each task waits for the one before, and all wait for the last.
fn in_turn(file: &mut File, part: &[u8]) -> Result {
    let (comm, rank, last, family) =
        (file.board.comm, file.board.rank, file.board.size - 1, file.family);
    let (mut failed, mut own) = (0_i64, Ok(()));
    let mut calls = || {
        if rank > 0 {
            mpi!(Recv(&raw mut failed, 1, family.int64, rank - 1, 0, comm, family.status_ignore))?;
        }
        if failed == 0 && !part.is_empty() {
            if core::mem::take(&mut file.behind) {
                file.appender.order.wait();
            }
            own = file.appender.append(part);
            failed = own.is_err().into();
            file.appender.order.fence();
        }
        if rank < last {
            mpi!(Send(&raw const failed, 1, family.int64, rank + 1, 0, comm))?;
        }
        mpi!(Bcast(&raw mut failed, 1, family.int64, last, comm))
    };
    calls().map_err(|code| file.raise(code))?;
    own.map_err(|error| file.failed(error))?;
    if failed == 0 { Ok(()) } else { Err(file.raise(family.error_io)) }
}
