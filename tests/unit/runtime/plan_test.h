/* What the tests of the runtime share. */
#ifndef TESTS_UNIT_RUNTIME_PLAN_TEST_H
#define TESTS_UNIT_RUNTIME_PLAN_TEST_H

#include "compiler/plan_writer.h"
#include "runtime/include/mpc.h"
#include "tests/unit/runtime/sample.h"
#include "tests/unit/scratch.h"

static inline void assert_has(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("expected \"%s\" in \"%s\"", part, text);
}

static inline void assert_status(mpc_status found, mpc_status expected, const char *part)
{
    assert_has(mpc_last_error(), part);
    assert_int_equal(found, expected);
}

static inline void assert_ok(mpc_status status)
{
    if (status != MPC_OK)
        fail_msg("%s: %s", mpc_status_name(status), mpc_last_error());
}

/* Writes "test.plan", and returns a copy of its bytes that may be changed. */
static inline struct plan_bytes encode(const struct plan *plan)
{
    struct bytes file = {0};
    assert_succeeds(plan_write(plan, &(struct spool){"test.plan"}, &diag) &&
                    file_map("test.plan", &arena, &file, &diag));
    return (struct plan_bytes){arena_copy(&arena, file.data, file.size), file.size};
}

static inline mpc_plan *load(const struct plan *source)
{
    mpc_plan *plan = NULL;
    encode(source);
    assert_ok(mpc_plan_load("test.plan", &plan));
    return plan;
}

#endif
