/* Each MPI task reads its neighbour's memory and opens its descriptor, as MPI libraries do on a node. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int task, tasks, seen = -1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &task);
    MPI_Comm_size(MPI_COMM_WORLD, &tasks);
    /* For kernels with Yama. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);

    struct { pid_t pid; void *address; int fd; } own = {getpid(), &task, open("/dev/null", O_RDONLY)}, next;
    MPI_Sendrecv(&own, sizeof own, MPI_BYTE, (task + tasks - 1) % tasks, 0, &next, sizeof next, MPI_BYTE,
                 (task + 1) % tasks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    struct iovec here = {&seen, sizeof seen}, there = {next.address, sizeof seen};
    char link[64];
    snprintf(link, sizeof link, "/proc/%d/fd/%d", next.pid, next.fd);
    if (process_vm_readv(next.pid, &here, 1, &there, 1, 0) < 0 || open(link, O_RDONLY) < 0) {
        perror("peek");
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    printf("%d>%d\n", task, seen);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
