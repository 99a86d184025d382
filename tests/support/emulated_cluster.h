/* What a test shares with the kernel that it emulates. This text is also compiled into that kernel. */
#ifndef TESTS_SUPPORT_EMULATED_CLUSTER_H
#define TESTS_SUPPORT_EMULATED_CLUSTER_H

enum { EMULATED_MOST_BLOCKS = 8 };

/* The blocks that are running. The test sets the first four fields and clears the rest. */
struct emulated_cluster {
    int blocks, threads, shared_bytes;
    unsigned char *shared[EMULATED_MOST_BLOCKS]; /* null once the block has exited */
    int barrier_arrivals[EMULATED_MOST_BLOCKS][4], cluster_arrivals;
    long progress;           /* counts the waits that have ended */
    const char *broken_rule; /* the first of the GPU's that the kernel broke */
};

#endif
