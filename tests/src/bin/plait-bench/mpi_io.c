/* mpi_io shared|ordered PATTERN COUNT: each rank makes COUNT writes of 100 bytes to the file that PATTERN
 * names with its rank. Prints the seconds from before the open until the file is synced and closed. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, count = atoi(argv[3]), ordered = !strcmp(argv[1], "ordered");
    char name[4096], bytes[100];
    MPI_File file;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    snprintf(name, sizeof name, argv[2], rank);
    memset(bytes, 'a' + rank, sizeof bytes);

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    while (count--)
        (ordered ? MPI_File_write_ordered : MPI_File_write_shared)(file, bytes, sizeof bytes, MPI_BYTE, MPI_STATUS_IGNORE);
    MPI_File_sync(file);
    MPI_File_close(&file);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("%.9f\n", MPI_Wtime() - start);
    MPI_Finalize();
    return 0;
}
