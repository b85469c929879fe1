/* ordered FILE ROUNDS: in each round, each rank writes its file part.ROUND.RANK in rank order. Then, in
 * as many rounds, it reads in rank order as many bytes as the next rank wrote, into mpi.ROUND.RANK. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static char bytes[8 << 20];

static FILE *open_numbered(const char *kind, int round, int rank, const char *mode) {
    char name[64];
    snprintf(name, sizeof name, "%s.%d.%d", kind, round, rank);
    FILE *file = fopen(name, mode);
    if (!file) {
        perror(name);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return file;
}

static int load_part(int round, int rank) {
    FILE *part = open_numbered("part", round, rank, "r");
    int len = fread(bytes, 1, sizeof bytes, part);
    fclose(part);
    return len;
}

int main(int argc, char **argv) {
    int rank, size, len;
    MPI_File file;
    MPI_Status status;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    int rounds = atoi(argv[2]);

    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    for (int round = 0; round < rounds; round++)
        MPI_File_write_ordered(file, bytes, load_part(round, rank), MPI_BYTE, &status);
    MPI_File_close(&file);
    MPI_Barrier(MPI_COMM_WORLD);

    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    for (int round = 0; round < rounds; round++) {
        MPI_File_read_ordered(file, bytes, load_part(round, (rank + 1) % size), MPI_BYTE, &status);
        MPI_Get_count(&status, MPI_BYTE, &len);
        FILE *share = open_numbered("mpi", round, rank, "w");
        fwrite(bytes, 1, len, share);
        fclose(share);
    }
    MPI_File_close(&file);
    MPI_Finalize();
    return 0;
}
