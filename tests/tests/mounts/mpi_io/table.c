/* table PATTERN SCENE: writes to the file that PATTERN names with the task's rank. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int rank, ranks, handled;
static MPI_File file;

static void count_error(MPI_File *from, int *code, ...) { handled++; }

static int say(int (*call)(MPI_File, const void *, int, MPI_Datatype, MPI_Status *), const char *what, int number) {
    char line[64];
    return call(file, line, sprintf(line, "%s %d %d\n", what, rank, number), MPI_CHAR, MPI_STATUS_IGNORE);
}

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

int main(int argc, char **argv) {
    char name[4096], *scene = argv[2];
    MPI_Errhandler handler;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    snprintf(name, sizeof name, argv[1], rank);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_CREATE | MPI_MODE_WRONLY | MPI_MODE_APPEND, MPI_INFO_NULL, &file);
    MPI_File_create_errhandler(count_error, &handler);

    if (!strcmp(scene, "steps")) {
        for (int step = 0; step < 100; step++) {
            if (rank == step % ranks) say(MPI_File_write_shared, "header", step);
            MPI_Barrier(MPI_COMM_WORLD);
            say(MPI_File_write_shared, "row", step);
            say(MPI_File_write_ordered, "footer", step);
        }
    } else if (!strcmp(scene, "trailer")) {
        /* Nothing orders the trailer among the rows. */
        for (int row = 0; row < 2000; row++) {
            say(MPI_File_write_shared, "row", row);
            if (rank == 1 && row == 1000) MPI_File_write_at(file, 1 << 20, "end", 3, MPI_CHAR, MPI_STATUS_IGNORE);
        }
    } else if (!strcmp(scene, "second")) {
        MPI_File other;
        say(MPI_File_write_ordered, "row", 0);
        if (rank == 1) {
            MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_WRONLY, MPI_INFO_NULL, &other);
            MPI_File_write_at(other, 100, "end", 3, MPI_CHAR, MPI_STATUS_IGNORE);
            MPI_File_close(&other);
        }
        say(MPI_File_write_ordered, "row", 1);
    } else if (!strcmp(scene, "groups")) {
        MPI_Comm group;
        MPI_File_close(&file);
        MPI_Comm_split(MPI_COMM_WORLD, rank == 1, 0, &group);
        MPI_File_open(group, name, MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
        MPI_File_set_view(file, rank == 1 ? 100 : 0, MPI_CHAR, MPI_CHAR, "native", MPI_INFO_NULL);
        if (rank == 1) MPI_File_write_shared(file, "end", 3, MPI_CHAR, MPI_STATUS_IGNORE);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank != 1) say(MPI_File_write_ordered, "row", 0);
    } else if (!strcmp(scene, "errors")) {
        MPI_File_set_errhandler(file, handler);
        int count = MPI_File_write_shared(file, "x", -1, MPI_CHAR, MPI_STATUS_IGNORE);
        int type = MPI_File_write_shared(file, "x", 1, MPI_DATATYPE_NULL, MPI_STATUS_IGNORE);
        if (class_of(count) != MPI_ERR_COUNT || class_of(type) != MPI_ERR_TYPE || handled != 2) return 1;
        say(MPI_File_write_ordered, "row", 0);
    } else if (!strcmp(scene, "late")) {
        /* A line of input says when each step may go on. */
        MPI_File_set_errhandler(file, handler);
        for (int step = 0; step < 2; step++) {
            say(MPI_File_write_shared, "row", step);
            MPI_Barrier(MPI_COMM_WORLD);
            if (rank == 0) puts("written"), fflush(stdout), getchar();
            MPI_Barrier(MPI_COMM_WORLD);
        }
        int synced = MPI_File_sync(file);
        if (class_of(synced) != MPI_ERR_IO || handled != 1) return 1;
    } else if (!strcmp(scene, "synced")) {
        say(MPI_File_write_shared, "row", 0);
        MPI_File_sync(file);
        if (rank == 0) puts("synced"), fflush(stdout), getchar();
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_File_close(&file);
    MPI_Finalize();
}
