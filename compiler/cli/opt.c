/* mpc opt FILE.ir --pass PASS[,PASS]: runs chosen passes alone, for studying and testing them. */
#include "compiler/cli/commands.h"
#include "compiler/driver.h"
#include "ir/text/dump.h"
#include "passes/pipeline.h"

#include <string.h>

static size_t last_pass(uint64_t passes)
{
    return 63 - (size_t)__builtin_clzll(passes);
}

/* The passes from fuse on work on launches, and so need a graph that can be lowered. */
static bool needs_lowering(uint64_t passes)
{
    for (size_t i = 0; passes && i <= last_pass(passes); i++)
        if (!strcmp(pass_info(i)->name, "fuse"))
            return true;
    return false;
}

/* An ordinary compile, with every optional pass that is not among `passes` switched off. */
static bool print_launches(struct session *session, uint64_t passes, struct compile_options compile)
{
    compile.disabled_passes |= ~passes;
    compile.dumped_passes = (uint64_t)1 << last_pass(passes);
    session->graph = driver_load(session->options->path, &(struct model_options){0}, &compile, session->diag);
    if (session->graph)
        session->compilation =
            driver_compile(session->graph, &compile, &(struct calibration_request){0}, session->diag);
    return session->compilation != NULL;
}

static bool print_graph(struct session *session, uint64_t passes, const struct compile_options *compile)
{
    session->graph = model_load(session->options->path, &(struct model_options){0}, session->diag);
    if (!session->graph || !compile_run_passes(session->graph, passes, compile, session->diag))
        return false;
    struct text text = {0};
    graph_print(session->graph, &text);
    fputs(text_string(&text), stdout);
    text_release(&text);
    return true;
}

bool command_opt(struct session *session)
{
    const struct options *options = session->options;
    if (!session_choose_target(session, false))
        return false;
    struct compile_options compile = {.target = session->target,
                                      .precision = options->precision,
                                      .weights = options_weight_format(options),
                                      .disabled_passes = options->disabled.passes,
                                      .dump_stream = stdout};
    uint64_t passes = options->chosen.passes;
    return needs_lowering(passes) ? print_launches(session, passes, compile)
                                  : print_graph(session, passes, &compile);
}
