/* lines CALLS FILE WRITER COUNT: appends lines of 100 B, by `stdio`, by `write`, or by `flock` round each write.
 * A line is the time, its writer, and its number. It prints a line when it is ready, and starts on reading one. */
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define LINE "%010ld%06ld %s %09d %s\n", now.tv_sec, now.tv_nsec / 1000, arguments[3], number, dots

int main(int count, char **arguments) {
    int by_stdio = !strcmp(arguments[1], "stdio"), locks = !strcmp(arguments[1], "flock"), lines = atoi(arguments[4]);
    char line[101], dots[71] = "";
    memset(dots, '.', 70);
    assert(puts("") >= 0 && fflush(stdout) == 0 && getchar() != EOF);
    FILE *file = fopen(arguments[2], "a");
    assert(file);
    int fd = fileno(file);
    for (int number = 0; number < lines; number++) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        if (by_stdio) {
            assert(fprintf(file, LINE) == 100 && fflush(file) == 0);
            continue;
        }
        /* The seek has the client learn the size that the last holder left. */
        assert(!locks || (flock(fd, LOCK_EX) == 0 && lseek(fd, 0, SEEK_END) >= 0));
        assert(write(fd, line, sprintf(line, LINE)) == 100);
        assert(!locks || flock(fd, LOCK_UN) == 0);
    }
    /* A task's own file is not the result, and need not be synced. */
    assert(strstr(arguments[2], ".part") || fsync(fd) == 0);
    return fclose(file);
}
