/* bypass SCENE FILE: appends to FILE in one of the ways that the preloaded library must get right.
 * A line is its writer, its number among that writer's, and as many dots as it says.
 * Lines go through stdio if $CALLS says so, and otherwise through write and writev. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wchar.h>

enum { PAGE = 4096, LONGEST = 6000, WARM = 20, MANY = 5000 };
static char **arguments, *pages;
static int fd, next[8], by_stdio;

static int compose(char *line, int writer, int number) {
    int dots = number % 97 == 0 ? number % 5000 : number % 60;
    int len = sprintf(line, "%d %d %d ", writer, number, dots);
    memset(line + len, '.', dots);
    line[len + dots] = '\n';
    return len + dots + 1;
}

/* Each writer has a stream of its own for each descriptor. Writer 0's passes its bytes straight on. */
static FILE *stream_of(int to, int writer) {
    static FILE *streams[8][16];
    static char buffers[8][16][2 * PAGE];
    FILE **stream = &streams[writer][to];
    if (!*stream) setvbuf(*stream = fdopen(to, "a"), buffers[writer][to], writer ? _IOFBF : _IONBF, 2 * PAGE);
    return *stream;
}

/* Says whether the line was taken. A stream must flag exactly the failures. */
static int send(int to, int writer, char *line, int len) {
    if (!by_stdio) return write(to, line, len) == len;
    FILE *stream = stream_of(to, writer);
    int taken = fwrite(line, 1, len, stream) == len && fflush(stream) == 0;
    assert(taken == !ferror(stream));
    return taken;
}

/* Without stdio, every third line goes by writev. */
static void put(int to, int writer, int count) {
    while (count--) {
        char line[LONGEST];
        int len = compose(line, writer, next[writer]);
        struct iovec parts[] = {{line, 3}, {NULL, 0}, {line + 3, len - 3}};
        errno = EDOM;
        assert(next[writer]++ % 3 || by_stdio ? send(to, writer, line, len) : writev(to, parts, 3) == len);
        assert(errno == EDOM);
    }
}

static int append_to(const char *path) { return open(path, O_WRONLY | O_APPEND | O_CREAT, 0666); }

static void reap(void) {
    int status;
    assert(wait(&status) > 0 && status == 0);
}

static void *thread(void *writer) {
    put(fd, (long)writer, MANY);
    return NULL;
}

static void threads(void) {
    pthread_t all[4];
    for (long i = 0; i < 4; i++) pthread_create(&all[i], NULL, thread, (void *)i);
    for (int i = 0; i < 4; i++) pthread_join(all[i], NULL);
}

static void tick(int signal) {
    int before = errno;
    if (next[1] < MANY) put(fd, 1, 1);
    errno = before;
}

static void signals(void) {
    put(fd, 1, 1);
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    put(fd, 0, 40 * MANY);
    signal(SIGALRM, SIG_IGN);
    put(fd, 1, MANY - next[1]);
}

/* Parent and child take turns at one sequence, each through a descriptor of its own. */
static void turns(void) {
    int baton[2][2];
    char byte = 0;
    put(fd, 0, WARM);
    assert(pipe(baton[0]) == 0 && pipe(baton[1]) == 0 && write(baton[0][1], &byte, 1) == 1);
    int child = fork() == 0, to = child ? dup(fd) : fd;
    for (next[0] += child; next[0] < MANY; next[0]++) {
        assert(read(baton[child][0], &byte, 1) == 1);
        put(to, 0, 1);
        assert(write(baton[!child][1], &byte, 1) == 1);
    }
    if (!child) reap();
}

/* Writer N is task N: 0 here, 1 in a spawned child, and 2 after this process has exec'd. */
static void family(void) {
    put(fd, 0, MANY / 2);
    assert(dup2(fd, 9) == 9);
    char *heir[] = {arguments[0], "heir", "/dev/null", NULL};
    setenv("SLURM_PROCID", "1", 1);
    if (vfork() == 0) {
        close(fd);
        execv(heir[0], heir);
    }
    put(9, 0, MANY / 2);
    reap();
    setenv("SLURM_PROCID", "2", 1);
    execv(heir[0], heir);
}

static void heir(void) { put(9, atoi(getenv("SLURM_PROCID")), MANY); }

/* Each line is begun by one of write and stdio, and ended by the other. */
static void mixed(void) {
    FILE *stream = fdopen(fd, "a");
    for (int number = 0; number < MANY; number++) {
        char line[LONGEST];
        int len = compose(line, 0, number), cut[] = {0, len / 2, len};
        for (int half = 0; half < 2; half++) {
            int size = cut[half + 1] - cut[half];
            if ((number + half) % 2) assert(write(fd, line + cut[half], size) == size);
            else assert(fwrite(line + cut[half], size, 1, stream) == 1 && fflush(stream) == 0);
        }
    }
}

static void *endless(void *unused) {
    for (int to = append_to("endless");;) assert(send(to, 2, "", 1));
}

/* Only writer 0 is meant for FILE. */
static void descriptors(void) {
    struct stat status;
    put(fd, 0, WARM);
    off_t offset = lseek(fd, 0, SEEK_CUR);
    assert(fstat(fd, &status) == 0 && status.st_size == offset);
    assert(write(fd, "", 0) == 0 && write(fd, NULL, 1) == -1 && errno == EFAULT);

    /* libc replaces the descriptor without calling anything that can be stood in for. */
    assert(fileno(freopen("other", "a", fdopen(fd, "a"))) == fd);
    put(fd, 1, WARM);
    assert(dup2(append_to(arguments[2]), fd) == fd);
    put(fd, 0, WARM);
    assert(close(fd) == 0 && write(fd, "x", 1) == -1 && errno == EBADF);

    int to = append_to("flags");
    for (int i = 0; i < WARM; i++) assert(write(to, "a", 1) == 1);
    assert(fcntl(dup(to), F_SETFL, 0) == 0 && write(to, "b", 1) == 1);
    assert(lseek(to, 1, SEEK_SET) == 1 && write(to, "c", 1) == 1);

    pthread_t cancelled;
    void *result;
    pthread_create(&cancelled, NULL, endless, NULL);
    while (stat("endless", &status) || status.st_size < WARM) {}
    assert(pthread_cancel(cancelled) == 0 && pthread_join(cancelled, &result) == 0);

    char request[32] = {[8] = 1};
    assert(ioctl(open(arguments[2], O_RDONLY), _IOWR(0xb9, 1, request), request) == -1 && errno == EPERM);
}

/* A stream that was opened to append asks the kernel where it is. One that was not counts for itself. */
static void offsets(void) {
    FILE *streams[] = {fopen(arguments[2], "a"), fdopen(fd, "w")};
    char line[LONGEST];
    long end = 0;
    for (int i = 0; i < 2; i++) {
        assert(setvbuf(streams[i], NULL, _IONBF, 0) == 0 && fseek(streams[i], end, SEEK_SET) == 0);
        for (int count = 1; count <= 5 * WARM; count++) {
            end += fwrite(line, 1, compose(line, 0, next[0]++), streams[i]);
            if (count % WARM == 0) assert(ftell(streams[i]) == end && !ferror(streams[i]));
        }
    }
}

/* The last line is left for exit to flush. */
static void wide(void) {
    FILE *stream = fdopen(fd, "a");
    char line[LONGEST];
    for (int number = 0; number < MANY; number++) {
        line[compose(line, 0, number)] = 0;
        assert(fflush(stream) == 0 && fwprintf(stream, L"%s", line) > 0);
    }
}

static void stall(int signal) {
    raise(SIGSTOP);
    mprotect(pages, 2 * PAGE, PROT_READ);
}

/* Stops in the middle of copying its last line. Ends with that write's errno. */
static void halt(void) {
    put(fd, 0, WARM);
    pages = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int len = compose(pages + PAGE - 10, 0, WARM);
    mprotect(pages + PAGE, PAGE, PROT_NONE);
    signal(SIGSEGV, stall);
    exit(send(fd, 0, pages + PAGE - 10, len) ? 0 : errno);
}

/* Writes until it fails, and prints the errno and how many lines were taken. */
static void flood(void) {
    char line[LONGEST];
    int count = 0;
    while (send(fd, 0, line, compose(line, 0, count)))
        if (++count % 2000 == 0) usleep(5000);
    printf("%d %d\n", errno, count);
}

static void plenty(void) { put(fd, atoi(arguments[3]), 40 * MANY); }

/* Fills its lane with noise, and then cuts the file short. */
static void scribble(void) {
    for (int round = 0; round < 40; round++, close(fd), fd = append_to(arguments[2])) {
        for (int i = 0; i < WARM; i++) (void)!write(fd, "x\n", 2);
        char entry[512], *lane = NULL, *path = NULL;
        FILE *maps = fopen("/proc/self/maps", "r");
        while (!path && fgets(entry, sizeof entry, maps))
            if (strstr(entry, "/lane.") && sscanf(entry, "%p", &lane)) path = strtok(strchr(entry, '/'), "\n");
        fclose(maps);
        // A crowded journal grants no lane.
        if (!path && round == 0) round--;
        if (!path) continue;
        *(volatile long *)(lane + 64) += 8 * (rand() % 1000);
        for (int i = 0; i < round * 50; i++) lane[rand() % (2 * PAGE)] = rand();
        if (round == 39) _exit(truncate(path, 0) && errno != ENOENT);
        memset(lane + 192, 0, 512);
    }
}

int main(int count, char **given) {
    arguments = given;
    by_stdio = getenv("CALLS") && !strcmp(getenv("CALLS"), "stdio");
    assert((fd = append_to(arguments[2])) >= 0);
#define SCENE(name) if (!strcmp(arguments[1], #name)) return name(), 0
    SCENE(threads); SCENE(signals); SCENE(turns); SCENE(family); SCENE(heir); SCENE(mixed);
    SCENE(descriptors); SCENE(halt); SCENE(flood); SCENE(plenty); SCENE(scribble); SCENE(offsets);
    SCENE(wide);
    return 2;
}
