/* Preloaded into bindfs, it holds back each of its replies to the kernel for 10 ms. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t writev(int fd, const struct iovec *buffers, int count) {
    usleep(10000);
    return syscall(SYS_writev, fd, buffers, count);
}
