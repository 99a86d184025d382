/* What the files behind mpc.h share. */
#ifndef RUNTIME_API_API_H
#define RUNTIME_API_API_H

#include "runtime/device.h"

#include <pthread.h>
#include <stdatomic.h>

struct mpc_entry {
    struct plan view; /* see plan_entry_at */
    const char *name;
};

struct mpc_plan {
    atomic_size_t references; /* the caller's, and one for each context */
    struct plan *plan;
    struct mpc_entry *entries;
    uint32_t n_entries;
    struct plan_bytes file;
    void *mapping, *copy; /* whichever holds the file's bytes, unless the caller does */
    size_t mapping_bytes;
    bool dropped_constants; /* from the mapping, since every upload has them */
    pthread_mutex_t lock;   /* guards `uploads` and the constants */
    struct upload *uploads;
    /* See targets.c. A further target has only `plan`, its entries and `loaded`. */
    mpc_plan *loaded;  /* the caller's plan, which may be this one */
    mpc_plan *targets; /* one for each of plan->targets, or NULL */
};

bool api_list_entries(mpc_plan *plan, struct failure *failure);
bool api_list_targets(mpc_plan *plan, struct failure *failure);
void api_release_targets(mpc_plan *plan);
/* The loaded plan, or the one of its targets that suits this GPU. NULL on failure. */
mpc_plan *api_choose_target(mpc_plan *plan, int ordinal, struct failure *failure);

/* The chosen target on a GPU, uploaded at the first request. It belongs to the plan. */
const struct device_plan *api_upload(const mpc_plan *target, int ordinal, struct failure *failure);

const struct plan *api_context_plan(const mpc_context *context);
struct device_context *api_context_device(const mpc_context *context);

/* Both keep the message for mpc_last_error, and return the status. */
mpc_status api_report(const struct failure *failure);
mpc_status api_null_argument(const char *function);

#endif
