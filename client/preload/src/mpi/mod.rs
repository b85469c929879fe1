//! Serves MPI-IO's shared pointer, for files on a mount, through MPI's profiling interface.
//!
//! Each function here stands in for both `MPI_NAME` and `PMPI_NAME`, since Fortran's bindings call the second.
//! Until a program opens a file, each only passes its call on. `docs/internals/mpi.md` has the design.

mod board;
mod calls;
mod file;
mod library;
mod mount;
mod narrow;
mod rounds;
mod sys;
mod table;
mod writers;

use core::ffi::c_int;

use self::calls::Call;
use self::library::{SUCCESS, Symbol};

/// Defines the functions of each list, which its handler serves.
macro_rules! export {
    ($($handler:expr => $($name:ident)*;)*) => {
        $($(export!(@one $handler, "MPI_", $name); export!(@one $handler, "PMPI_", $name);)*)*
    };
    (@one $handler:expr, $prefix:literal, $name:ident) => {
        const _: () = {
            type W = usize;
            #[cfg_attr(preloaded, unsafe(export_name = concat!($prefix, stringify!($name))))]
            unsafe extern "C" fn entry(a: W, b: W, c: W, d: W, e: W, f: W, g: W, h: W, i: W, j: W, k: W, l: W, m: W, n: W) -> c_int {
                static NEXT: Symbol = Symbol::new(concat!($prefix, stringify!($name), "\0"));
                let words = &[a, b, c, d, e, f, g, h, i, j, k, l, m, n];
                $handler(Call { next: &NEXT, words }).err().unwrap_or(SUCCESS)
            }
        };
    };
}

export! {
    calls::open => File_open;
    calls::close => File_close;
    calls::sync => File_sync;
    calls::set_view => File_set_view;
    calls::rearrange => File_seek_shared File_set_size File_preallocate File_set_atomicity;
    calls::get_position_shared => File_get_position_shared;

    // MPI 4 has a form of each call with a large count, whose name ends in `_c`.
    calls::write_shared::<false> => File_write_shared;
    calls::write_shared::<true> => File_write_shared_c;
    calls::iwrite_shared::<false> => File_iwrite_shared;
    calls::iwrite_shared::<true> => File_iwrite_shared_c;
    calls::write_ordered::<false> => File_write_ordered;
    calls::write_ordered::<true> => File_write_ordered_c;
    calls::write_ordered_begin::<false> => File_write_ordered_begin;
    calls::write_ordered_begin::<true> => File_write_ordered_begin_c;
    calls::write_ordered_end => File_write_ordered_end;
    calls::read_shared::<false> => File_read_shared;
    calls::read_shared::<true> => File_read_shared_c;
    calls::iread_shared::<false> => File_iread_shared;
    calls::iread_shared::<true> => File_iread_shared_c;
    calls::read_ordered => File_read_ordered File_read_ordered_c File_read_ordered_begin File_read_ordered_begin_c;
    calls::write_elsewhere =>
        File_write File_write_c File_write_at File_write_at_c File_iwrite File_iwrite_c File_iwrite_at File_iwrite_at_c
        File_write_all File_write_all_c File_write_at_all File_write_at_all_c
        File_iwrite_all File_iwrite_all_c File_iwrite_at_all File_iwrite_at_all_c
        File_write_all_begin File_write_all_begin_c File_write_at_all_begin File_write_at_all_begin_c;

    // A receive counts too, since it ends a synchronous send.
    calls::fenced =>
        Send Bsend Ssend Rsend Isend Ibsend Issend Irsend Recv Irecv Mrecv Imrecv
        Sendrecv Sendrecv_replace Isendrecv Isendrecv_replace Start Startall Pready Pready_range Pready_list
        Send_c Bsend_c Ssend_c Rsend_c Isend_c Ibsend_c Issend_c Irsend_c Recv_c Irecv_c Sendrecv_c Sendrecv_replace_c
        Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv Alltoallw
        Reduce Allreduce Reduce_scatter Reduce_scatter_block Scan Exscan
        Bcast_c Gather_c Gatherv_c Scatter_c Scatterv_c Allgather_c Allgatherv_c Alltoall_c Alltoallv_c Alltoallw_c
        Reduce_c Allreduce_c Reduce_scatter_c Reduce_scatter_block_c Scan_c Exscan_c
        Ibarrier Ibcast Igather Igatherv Iscatter Iscatterv Iallgather Iallgatherv Ialltoall Ialltoallv Ialltoallw
        Ireduce Iallreduce Ireduce_scatter Ireduce_scatter_block Iscan Iexscan
        Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw
        Ineighbor_allgather Ineighbor_allgatherv Ineighbor_alltoall Ineighbor_alltoallv Ineighbor_alltoallw
        Put Rput Accumulate Raccumulate Get_accumulate Rget_accumulate Fetch_and_op Compare_and_swap
        Win_fence Win_post Win_complete Win_unlock Win_unlock_all Win_sync
        Comm_dup Comm_split Comm_split_type Comm_create;
}
