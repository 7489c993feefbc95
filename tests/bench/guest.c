// The least that a guest can do. As PID 1 it serves on vsock, and is the floor; otherwise on TCP.
// A request is one byte: x runs /bin/true, s the script that follows up to a NUL, r reads TRANSFER bytes, w writes as
// many. Then comes one byte of answer, unless the script has failed.
#include <sys/socket.h>
#include <linux/vm_sockets.h>
#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PORT = 5000, TRANSFER = 64 << 20 };
static char block[64 << 10];

static int listen_on(void *address, socklen_t size) {
    int listener = socket(((struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    if (bind(listener, address, size) != 0 || listen(listener, 64) != 0) _exit(1);
    return listener;
}

static int run_script(int peer) {
    long len = 0, count;
    do {
        if ((count = read(peer, block + len, sizeof block - len)) <= 0) return -1;
        len += count;
    } while (block[len - 1] != 0);
    if (vfork() == 0) _exit(execl("/bin/sh", "sh", "-c", block, (char *)0));
    int status = -1;
    wait(&status);
    return status;
}

static void serve(int peer) {
    char request;
    if (read(peer, &request, 1) != 1) return;
    if (request == 'x') {
        if (vfork() == 0) _exit(execl("/bin/true", "true", (char *)0));
        wait(0);
    }
    if (request == 's' && run_script(peer) != 0) return;
    for (long left = request == 'r' || request == 'w' ? TRANSFER : 0, moved = 1; left > 0 && moved > 0; left -= moved)
        moved = request == 'r' ? read(peer, block, sizeof block) : write(peer, block, sizeof block);
    if (write(peer, "k", 1) != 1) return;
}

int main(void) {
    struct sockaddr_vm vsock = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = PORT};
    struct sockaddr_in tcp = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    int listener = getpid() == 1 ? listen_on(&vsock, sizeof vsock) : listen_on(&tcp, sizeof tcp);
    // Each announces that it listens.
    vsock.svm_cid = VMADDR_CID_HOST;
    if (getpid() == 1 ? connect(socket(AF_VSOCK, SOCK_STREAM, 0), (void *)&vsock, sizeof vsock) : write(1, "\n", 1) != 1) return 1;
    for (;;) {
        int peer = accept(listener, 0, 0);
        serve(peer);
        close(peer);
    }
}
