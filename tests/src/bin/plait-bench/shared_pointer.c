/* shared_pointer write|read FILE LENGTH COUNT: each rank makes COUNT ordered writes of LENGTH bytes, or
 * shared reads of LENGTH bytes until none is left. Prints the seconds, and how many reads gave bytes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, got, length = atoi(argv[3]), count = atoi(argv[4]), writes = !strcmp(argv[1], "write");
    long reads = 0, all_reads;
    MPI_File file;
    MPI_Status status;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    char *bytes = memset(malloc(length), 'a' + rank, length);

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    int mode = writes ? MPI_MODE_CREATE | MPI_MODE_WRONLY : MPI_MODE_RDONLY;
    MPI_File_open(MPI_COMM_WORLD, argv[2], mode, MPI_INFO_NULL, &file);
    if (writes) {
        while (count--)
            MPI_File_write_ordered(file, bytes, length, MPI_BYTE, &status);
        MPI_File_sync(file);
    } else {
        do {
            MPI_File_read_shared(file, bytes, length, MPI_BYTE, &status);
            MPI_Get_count(&status, MPI_BYTE, &got);
        } while (got == length && ++reads);
    }
    MPI_File_close(&file);
    MPI_Reduce(&reads, &all_reads, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%.9f %ld\n", MPI_Wtime() - start, all_reads);
    MPI_Finalize();
    return 0;
}
