//! Makes a call with large counts through its older form, for a library that has only that.
//!
//! mpi4py's wheels use a `_c` function wherever one is defined, and this library defines them.

use core::ffi::c_int;

use super::library::{Result, Words, mpi};
use super::sys::Buffer;

/// The same in both families.
const ERROR_COUNT: c_int = 2;

/// The positions of a call's counts, of its arrays with a count for each task, and of its communicator.
type Shape = (&'static [usize], &'static [usize], usize);

fn shape(name: &str) -> Shape {
    match name {
        "Sendrecv" => (&[1, 6], &[], 0),
        "Gather" | "Scatter" | "Allgather" | "Alltoall" => (&[1, 4], &[], 0),
        "Reduce" | "Allreduce" | "Reduce_scatter_block" | "Scan" | "Exscan" => (&[2], &[], 0),
        "Gatherv" => (&[1], &[4, 5], 8),
        "Scatterv" => (&[5], &[1, 2], 8),
        "Allgatherv" => (&[1], &[4, 5], 7),
        "Alltoallv" | "Alltoallw" => (&[], &[1, 2, 5, 6], 8),
        "Reduce_scatter" => (&[], &[2], 5),
        _ if name.contains("write_at") || name.contains("read_at") => (&[3], &[], 0),
        _ if name.starts_with("File_") => (&[2], &[], 0),
        _ => (&[1], &[], 0),
    }
}

/// `name` is the older form's, with no prefix. None of those that take arrays goes on after it returns.
pub fn call(name: &str, mut words: Words, older: impl FnOnce(Words) -> c_int) -> Result<c_int> {
    let narrow = |count: i64| c_int::try_from(count).map_err(|_| ERROR_COUNT);
    let ((counts, arrays, comm), mut copies) = (shape(name), [const { None }; 4]);
    counts.iter().try_for_each(|at| narrow(words[*at] as i64).map(drop))?;
    for (&at, copy) in arrays.iter().zip(&mut copies) {
        // An array that the call ignores.
        if words[at] == 0 {
            continue;
        }
        let len = tasks(words[comm], name != "Reduce_scatter")?;
        let copy = copy.insert(Buffer::new(len * size_of::<c_int>()).ok_or(ERROR_COUNT)?).bytes();
        // SAFETY: the program has promised MPI a count or an address for each task.
        let large = unsafe { core::slice::from_raw_parts(words[at] as *const i64, len) };
        for (place, count) in copy.as_chunks_mut().0.iter_mut().zip(large) {
            *place = narrow(*count)?.to_ne_bytes();
        }
        words[at] = copy.as_ptr() as usize;
    }
    Ok(older(words))
}

/// With `remote`, those of the other group if there are two.
fn tasks(comm: usize, remote: bool) -> Result<usize> {
    let (mut has_two, mut size): (c_int, c_int) = (0, 0);
    mpi!(Comm_test_inter(comm, &raw mut has_two))?;
    if remote && has_two != 0 {
        mpi!(Comm_remote_size(comm, &raw mut size))?;
    } else {
        mpi!(Comm_size(comm, &raw mut size))?;
    }
    Ok(size as usize)
}
