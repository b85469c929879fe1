/* write_shared OUTPUT LENGTH COUNT: each rank appends the records in its file records<rank>.
 * Prints the seconds from before the open until the output is synced. */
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
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    require(argc == 4, "arguments");
    size_t length = atol(argv[2]), count = atol(argv[3]);

    char name[32], *records = malloc(length * count);
    snprintf(name, sizeof name, "records%d", rank);
    FILE *input = fopen(name, "r");
    require(records && input && fread(records, length, count, input) == count, name);

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    MPI_File file;
    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    for (size_t i = 0; i < count; i++)
        MPI_File_write_shared(file, records + i * length, length, MPI_BYTE, MPI_STATUS_IGNORE);
    /* The close merges the ranks' logs, so the sync must follow it. */
    MPI_File_close(&file);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        require(fsync(open(argv[1], O_WRONLY)) == 0, argv[1]);
        printf("%.9f\n", MPI_Wtime() - start);
    }
    MPI_Finalize();
    return 0;
}
