/* A program cannot safely fork once it has threads and a GPU. So an early copy of it, the nursery, does
 * nothing but fork a worker for each socket that it is sent. A worker answers on its socket until that
 * closes.
 */
#include "base/workers.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static struct {
    pid_t nursery; /* 0 when there is none */
    int nursery_socket;
    pthread_mutex_t lock;
    LIST(int) idle;
} workers = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool send_all(int socket, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = send(socket, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        done += (size_t)MAX(count, 0);
    }
    return true;
}

static bool receive_all(int socket, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = recv(socket, (char *)data + done, size - done, 0);
        if (!count || (count < 0 && errno != EINTR))
            return false;
        done += (size_t)MAX(count, 0);
    }
    return true;
}

static bool send_message(int socket, struct bytes message)
{
    return send_all(socket, &message.size, sizeof message.size) &&
           send_all(socket, message.data, message.size);
}

/* Appends only a whole message. */
static bool receive_message(int socket, struct text *message)
{
    size_t size;
    if (!receive_all(socket, &size, sizeof size))
        return false;
    char *data = allocate(size, 1);
    bool whole = receive_all(socket, data, size);
    if (whole)
        text_append(message, data, size);
    free(data);
    return whole;
}

/* Neither end takes the place of a standard stream that the program was started without. */
static bool open_socket_pair(int ends[2])
{
    int first[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, first))
        return false;
    for (int i = 0; i < 2; i++) {
        ends[i] = fcntl(first[i], F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(first[i]);
    }
    if (MIN(ends[0], ends[1]) >= 0)
        return true;
    if (MAX(ends[0], ends[1]) >= 0)
        close(MAX(ends[0], ends[1]));
    return false;
}

/* One byte that carries a file descriptor. */
struct parcel {
    char byte;
    struct iovec content;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header;
};

static struct msghdr *prepare_parcel(struct parcel *parcel)
{
    *parcel = (struct parcel){.content = {&parcel->byte, 1},
                              .header = {.msg_iov = &parcel->content,
                                         .msg_iovlen = 1,
                                         .msg_control = parcel->control,
                                         .msg_controllen = sizeof parcel->control}};
    return &parcel->header;
}

static void send_file(int socket, int file)
{
    struct parcel parcel;
    struct msghdr *header = prepare_parcel(&parcel);
    struct cmsghdr *control = CMSG_FIRSTHDR(header);
    *control = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(control), &file, sizeof file);
    sendmsg(socket, header, MSG_NOSIGNAL);
}

static bool receive_file(int socket, int *file)
{
    struct parcel parcel;
    struct msghdr *header = prepare_parcel(&parcel);
    const struct cmsghdr *control = recvmsg(socket, header, 0) == 1 ? CMSG_FIRSTHDR(header) : NULL;
    if (control)
        memcpy(file, CMSG_DATA(control), sizeof *file);
    return control;
}

/* The child keeps `own`, is killed if its parent is, and runs none of the program's exit handlers. */
static pid_t fork_child(void (*run)(int socket), int own, int parents)
{
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(parents);
        run(own);
        _exit(0);
    }
    close(own);
    return child;
}

static void run_worker(int socket)
{
    for (bool open = true; open;) {
        worker_function *function; /* a fork has its parent's addresses */
        struct text request = {0}, reply = {0};
        open = receive_all(socket, (void *)&function, sizeof function) && receive_message(socket, &request);
        if (open) {
            function((struct bytes){text_string(&request), request.length}, &reply);
            open = send_message(socket, (struct bytes){reply.bytes, reply.length});
        }
        text_release(&request);
        text_release(&reply);
    }
}

static void run_nursery(int socket)
{
    for (int file; receive_file(socket, &file);)
        fork_child(run_worker, file, socket);
    close(socket);
    while (wait(NULL) > 0)
        continue;
}

void workers_start(void)
{
    int ends[2];
    if (!open_socket_pair(ends))
        return;
    pid_t nursery = fork_child(run_nursery, ends[1], ends[0]);
    if (nursery < 0) {
        close(ends[0]);
        return;
    }
    workers.nursery = nursery;
    workers.nursery_socket = ends[0];
}

void workers_stop(void)
{
    if (!workers.nursery)
        return;
    while (workers.idle.count)
        close(workers.idle.items[--workers.idle.count]);
    free(workers.idle.items);
    memset(&workers.idle, 0, sizeof workers.idle);
    close(workers.nursery_socket);
    waitpid(workers.nursery, NULL, 0);
    workers.nursery = 0;
}

/* If the nursery fails to make a worker, the first call finds the socket closed. */
static int borrow_worker(void)
{
    pthread_mutex_lock(&workers.lock);
    int ends[2] = {workers.idle.count ? workers.idle.items[--workers.idle.count] : -1};
    pthread_mutex_unlock(&workers.lock);
    if (ends[0] >= 0)
        return ends[0];
    if (!workers.nursery || !open_socket_pair(ends))
        return -1;
    send_file(workers.nursery_socket, ends[1]);
    close(ends[1]);
    return ends[0];
}

void workers_call(worker_function *function, struct bytes request, struct text *reply)
{
    int socket = borrow_worker();
    if (socket >= 0 && send_all(socket, (const void *)&function, sizeof function) &&
        send_message(socket, request) && receive_message(socket, reply)) {
        pthread_mutex_lock(&workers.lock);
        LIST_PUSH(workers.idle, socket);
        pthread_mutex_unlock(&workers.lock);
        return;
    }
    if (socket >= 0)
        close(socket);
    function(request, reply);
}
