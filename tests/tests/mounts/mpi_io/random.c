/* random PATTERN FIRST COUNT: for each seed, makes a random run of calls on the file that PATTERN names with the seed
 * and the task's rank. Only barriers and messages order the calls. The first task prints what all have seen. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS = 30, ROOM = 1 << 16, WORLD_MAX = 8 };
static int rank, ranks;
static unsigned long long state;
static char data[ROOM], seen[1 << 14];
static MPI_Datatype gapped;

/* Every task draws the same numbers. */
static int draw(int below) {
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 33) % below;
}

static void note(const char *what, long long value) {
    sprintf(seen + strlen(seen), " %s=%lld", what, value);
}

static void note_count(const char *what, MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    note(what, count);
}

static void note_read(const char *what, int count) {
    unsigned sum = 0;
    for (int at = 0; at < 4 * count; at++) sum = sum * 31 + data[at];
    note(what, sum);
}

static void settle(MPI_File file) {
    MPI_File_sync(file);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File_sync(file);
}

static void step(MPI_File file, int number, int reads) {
    static const int LENGTHS[] = {0, 1, 3, 25, 25, 124, 125, 1024, 3000};
    int kind = draw(24), mine = draw(ranks) == rank, counts[WORLD_MAX], most = draw(3) ? 6 : 9;
    for (int each = 0; each < ranks; each++) counts[each] = LENGTHS[draw(most)];
    int count = counts[rank], choice = draw(4), far = draw(300);
    MPI_Datatype type = draw(4) ? MPI_INT : gapped;
    MPI_Status status;
    MPI_Request request;
    MPI_Offset at, size;
    for (int place = 0; place < ROOM; place++) data[place] = 'a' + (number + rank + place / 3) % 26;
    sprintf(seen + strlen(seen), " [%d]", kind);

    if (kind < 5) {
        for (int time = 0; mine && time < (choice ? 1 : 20); time++) MPI_File_write_shared(file, data, count, type, &status);
        if (mine) note_count("shared", &status, type);
    } else if (kind < 7) {
        if (mine) MPI_File_iwrite_shared(file, data, count, type, &request), MPI_Wait(&request, &status);
        if (mine) note_count("ishared", &status, type);
    } else if (kind < 9) {
        if (rank < ranks - 1) MPI_Recv(NULL, 0, MPI_INT, rank + 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_File_write_shared(file, data, count, type, MPI_STATUS_IGNORE);
        if (rank > 0) MPI_Send(NULL, 0, MPI_INT, rank - 1, 0, MPI_COMM_WORLD);
    } else if (kind < 12) {
        MPI_File_write_ordered(file, data, count, type, &status);
        note_count("ordered", &status, type);
    } else if (kind < 13) {
        MPI_File_write_ordered_begin(file, data, count, type);
        MPI_File_write_ordered_end(file, data, &status);
    } else if (kind < 15) {
        MPI_File_get_position_shared(file, &at);
        note("position", at);
    } else if (kind < 16) {
        MPI_File_get_position_shared(file, &at);
        MPI_Barrier(MPI_COMM_WORLD);
        if (choice) MPI_File_seek_shared(file, choice == 1 ? far : at / choice, MPI_SEEK_SET);
    } else if (kind < 19) {
        settle(file);
        MPI_File_get_size(file, &size);
        note("size", size);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_File_set_view(file, choice ? size : far, choice == 1 ? MPI_INT : MPI_BYTE,
                          choice == 1 ? MPI_INT : MPI_BYTE, "native", MPI_INFO_NULL);
        MPI_File_seek_shared(file, 0, MPI_SEEK_SET);
    } else if (kind < 20) {
        MPI_File_get_position_shared(file, &at);
        MPI_Barrier(MPI_COMM_WORLD);
        if (mine) MPI_File_write_at(file, choice ? at + far * (choice - 1) : at / 2, data, count, type, &status);
    } else if (kind < 21 && reads) {
        MPI_File_get_position_shared(file, &at);
        settle(file);
        /* Libraries differ in what a read past the end leaves. */
        if (mine && choice) MPI_File_write_at(file, at, data, count, MPI_INT, &status);
        memset(data, 0, ROOM);
        if (mine && choice) MPI_File_read_shared(file, data, count, MPI_INT, &status), note_read("read", count);
    } else if (kind < 22) {
        MPI_File_set_atomicity(file, choice == 0);
    } else if (kind < 23 && choice == 0) {
        settle(file);
        MPI_File_set_size(file, far);
    } else if (kind == 23 && choice == 0) {
        MPI_File_set_view(file, far, MPI_INT, gapped, "native", MPI_INFO_NULL);
        MPI_File_seek_shared(file, 0, MPI_SEEK_SET);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    static char all[WORLD_MAX][sizeof seen];
    MPI_Datatype lone;
    MPI_Info hints;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_Type_contiguous(1, MPI_INT, &lone);
    MPI_Type_create_resized(lone, 0, 8, &gapped);
    MPI_Type_commit(&gapped);
    /* Otherwise ROMIO fills the gaps of a strided write past the end with whatever its buffer held. */
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "romio_ds_write", "disable");
    MPI_Info_set(hints, "romio_cb_write", "disable");
    for (int seed = atoi(argv[2]); seed < atoi(argv[2]) + atoi(argv[3]); seed++) {
        char name[4096];
        MPI_File file;
        snprintf(name, sizeof name, argv[1], seed, rank);
        state = seed, seen[0] = 0;
        int reads = draw(2);
        MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_CREATE | (reads ? MPI_MODE_RDWR : MPI_MODE_WRONLY), hints, &file);
        for (int number = 0; number < STEPS; number++) step(file, number, reads);
        MPI_File_close(&file);
        MPI_Gather(seen, sizeof seen, MPI_CHAR, all, sizeof seen, MPI_CHAR, 0, MPI_COMM_WORLD);
        for (int each = 0; rank == 0 && each < ranks; each++) printf("seed %d task %d:%s\n", seed, each, all[each]);
    }
    MPI_Finalize();
}
