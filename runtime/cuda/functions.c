#include "runtime/device.h"

const struct device_functions cuda_device = {
    .resolve = device_resolve,
    .architecture = device_architecture,
    .plan_create = device_plan_create,
    .plan_destroy = device_plan_destroy,
    .plan_holds_constants = device_plan_holds_constants,
    .plan_read_constants = device_plan_read_constants,
    .context_create = device_context_create,
    .context_destroy = device_context_destroy,
    .notes = device_notes,
    .fallback_runs = device_fallback_runs,
    .bytes = device_bytes,
    .select = device_select,
    .lend = device_lend,
    .loans = device_loans,
    .write = device_write,
    .read = device_read,
    .state_memory = device_state_memory,
    .address = device_address,
    .run = device_run,
    .run_step = device_run_step,
    .time_steps = device_time_steps,
    .stream = device_stream,
    .enqueue = device_enqueue,
    .wait = device_wait,
    .load_weights = device_load_weights,
    .follow_weights = device_follow_weights,
    .refused_weights = device_refused_weights,
};

const struct device_functions *const api_device = &cuda_device;
