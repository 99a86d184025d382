/* The mpc command. Only this file decides an exit status. */
#include "base/mapping.h"
#include "base/terminal.h"
#include "base/timeline.h"
#include "base/workers.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/targets.h"
#include "ir/reference/matrix.h"

#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum exit_status { STATUS_DONE, STATUS_FAILED, STATUS_USAGE };

static bool dispatch(const struct options *options, struct diag *diag)
{
    if (options->help && options->command_named) {
        print_command_help(options->command, stdout);
    } else if (options->help) {
        print_overview(stdout);
    } else if (options->version) {
        puts("mpc " MPC_VERSION);
    } else if (options->compare && path_ends_with(options->path, ".json")) {
        return compare_result_files(options, diag);
    } else {
        return targets_run_command(options, diag);
    }
    return true;
}

static bool flush_results(struct diag *diag)
{
    if (fflush(stdout) != 0)
        return diag_error(diag, "cannot write to standard output: %s", strerror(errno));
    return !ferror(stdout) || diag_error(diag, "cannot write to standard output");
}

/* The evaluator and NVRTC free and allocate the same megabytes over and over. Handing them back to the system
 * each time would interrupt every other thread, and fault them in again. */
static void keep_freed_memory(void)
{
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
    mallopt(M_TOP_PAD, 4 << 20);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return STATUS_USAGE;
    }
    signal(SIGXFSZ, SIG_IGN); /* a limit on file size then fails the write, with a message */
    mappings_survive_truncation();
    terminal_escape_streams();
    keep_freed_memory();
    matrix_prepare();
    if (getenv("MPC_TUNE_LOG"))
        timeline_start();
    struct diag diag = {.stream = stderr};
    struct options options;
    enum exit_status status = STATUS_USAGE;
    if (options_parse(argc - 1, argv + 1, &options, &diag)) {
        if (options.is_model)
            workers_start();
        bool done = dispatch(&options, &diag);
        workers_stop();
        status = flush_results(&diag) && done ? STATUS_DONE : STATUS_FAILED;
    }
    timeline_finish(stderr);
    if (status != STATUS_DONE)
        fprintf(stderr, "%s\n", text_string(&diag.error));
    if (status == STATUS_USAGE && options.command_named)
        fprintf(stderr, "See `mpc %s --help`.\n", command_table[options.command].name);
    else if (status == STATUS_USAGE)
        fputs("See `mpc --help`.\n", stderr);
    diag_clear(&diag);
    options_release(&options);
    return status;
}
