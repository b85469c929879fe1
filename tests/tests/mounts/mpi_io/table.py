"""The scene "steps" of table.c."""

import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
mode = MPI.MODE_CREATE | MPI.MODE_WRONLY | MPI.MODE_APPEND
file = MPI.File.Open(world, sys.argv[1] % world.rank, mode)
for step in range(100):
    if world.rank == step % world.size:
        file.Iwrite_shared(b"header %d %d\n" % (world.rank, step)).Wait()
    world.barrier()
    file.Write_shared(b"row %d %d\n" % (world.rank, step))
    file.Write_ordered(b"footer %d %d\n" % (world.rank, step))
file.Close()
