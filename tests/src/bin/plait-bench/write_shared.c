/* write_shared INPUT OUTPUT LENGTH COUNT: each rank appends the records in its file INPUT<rank>.
 * Prints the seconds from before the open until the output is synced, and a rank's mean time writing. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void require(int holds, const char *what) {
    if (!holds) {
        perror(what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    require(argc == 5, "arguments");
    size_t length = atol(argv[3]), count = atol(argv[4]);

    char name[4096], *records = malloc(length * count);
    snprintf(name, sizeof name, "%s%d", argv[1], rank);
    FILE *input = fopen(name, "r");
    require(records && input && fread(records, length, count, input) == count, name);

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    MPI_File file;
    MPI_File_open(MPI_COMM_WORLD, argv[2], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    double opened = MPI_Wtime();
    for (size_t i = 0; i < count; i++)
        MPI_File_write_shared(file, records + i * length, length, MPI_BYTE, MPI_STATUS_IGNORE);
    double blocked = (MPI_Wtime() - opened) / ranks, mean;
    /* The close merges the ranks' logs, so the sync must follow it. */
    MPI_File_close(&file);
    MPI_Reduce(&blocked, &mean, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        require(fsync(open(argv[2], O_WRONLY)) == 0, argv[2]);
        printf("seconds %.9f %.9f\n", MPI_Wtime() - start, mean);
    }
    MPI_Finalize();
    return 0;
}
