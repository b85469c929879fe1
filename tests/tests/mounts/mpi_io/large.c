/* large PATTERN: uses MPI 4's large counts wherever they are defined, as mpi4py's wheels do. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>

#if MPI_VERSION < 4
__attribute__((weak)) int MPI_Bcast_c(), MPI_Gatherv_c(), MPI_Alltoallv_c(), MPI_File_write_ordered_c();
#endif

int main(int argc, char **argv) {
    int rank, all[3], mixed[3];
    MPI_Count one = 1, ones[] = {1, 1, 1};
    MPI_Aint forwards[] = {0, 1, 2}, backwards[] = {2, 1, 0};
    MPI_File file;
    char name[4096], line[64];
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Comm_rank(world, &rank);
    MPI_Gatherv_c(&rank, one, MPI_INT, all, rank ? NULL : ones, rank ? NULL : backwards, MPI_INT, 0, world);
    MPI_Bcast_c(all, 3 * one, MPI_INT, 0, world);
    all[1] += 10 * rank;
    MPI_Alltoallv_c(all, ones, forwards, MPI_INT, mixed, ones, backwards, MPI_INT, world);
    assert(MPI_VERSION >= 4 || MPI_Bcast_c(all, one << 32, MPI_INT, 0, world) == MPI_ERR_COUNT);

    snprintf(name, sizeof name, argv[1], rank);
    MPI_File_open(world, name, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_Count len = sprintf(line, "%d %d %d\n", mixed[0], mixed[1], mixed[2]);
    MPI_File_write_ordered_c(file, line, len, MPI_CHAR, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Finalize();
}
