/* Prints by how many percent an append to a local file is slower through the preloaded write than through
 * libc's. They take short turns at random in one process, since runs differ by far more than that. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { TURNS = 2000, WRITES = 256 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b) { return *(double *)a > *(double *)b ? 1 : -1; }

int main(void) {
    static double ratios[TURNS];
    static char record[100];
    typeof(write) *sides[] = {dlsym(dlopen("libc.so.6", RTLD_NOW), "write"), dlsym(RTLD_DEFAULT, "write")};
    int fd = open("other-io", O_WRONLY | O_APPEND | O_CREAT, 0600);
    assert(sides[0] != sides[1]);
    for (int turn = 0; turn < TURNS; turn++) {
        double times[2];
        for (int step = 0, side = rand() % 2; step < 2; step++, side = !side) {
            double start = now();
            for (int i = 0; i < WRITES; i++) assert(sides[side](fd, record, sizeof record) == sizeof record);
            times[side] = now() - start;
        }
        ratios[turn] = times[1] / times[0];
    }
    qsort(ratios, TURNS, sizeof *ratios, ascending);
    printf("%f\n", 100 * (ratios[TURNS / 2] - 1));
    return 0;
}
