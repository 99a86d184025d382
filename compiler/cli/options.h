/* The command line, parsed. options.c has the one table of options, and commands.c that of commands. */
#ifndef COMPILER_CLI_OPTIONS_H
#define COMPILER_CLI_OPTIONS_H

#include "compiler/compile.h"
#include "frontend/model.h"

enum command_id {
    COMMAND_COMPILE,
    COMMAND_RUN,
    COMMAND_TRAIN,
    COMMAND_CHECK,
    COMMAND_BENCH,
    COMMAND_EXPLAIN,
    COMMAND_OPT,
    COMMAND_COUNT
};

/* All but opt, which is a tool for mpc's own developers and takes few options. Bit i is command i. */
enum { USER_COMMANDS = (1 << COMMAND_OPT) - 1 };

/* The NAME=VALUE pairs of a repeated option. No name comes twice. */
typedef LIST(struct setting) setting_list;

typedef LIST(const char *) name_list;

struct optional_count {
    bool given;
    uint64_t value;
};

struct optional_real {
    bool given;
    double value;
};

struct optional_tune {
    bool given;
    enum tune_level value;
};

struct pass_set {
    uint64_t passes; /* bit i is pass_info(i) */
    bool source;     /* the graph as loaded */
};

/* Checkpoints store these numbers. */
enum schedule { SCHEDULE_CONSTANT, SCHEDULE_COSINE };

struct optional_schedule {
    bool given;
    enum schedule value;
};

/* Options of the training loop. They do not change what one step computes. */
struct training_options {
    struct optional_count steps, epochs, warmup, decay_steps, save_every, log_every;
    struct optional_real rate, final_rate;
    struct optional_schedule schedule;
    const char *save, *resume, *loss_csv;
    bool shuffle;
};

/* A zeroed one holds every default. */
struct options {
    enum command_id command;
    bool command_named; /* not just the default one */
    const char *path;   /* the MODEL or PLAN */
    bool is_model;

    const char *weights, *operators, *target, *tuning, *output, *output_dir, *depfile, *entry;
    setting_list settings, inputs, expected;
    enum precision precision;
    struct weight_format quantize;
    struct optional_count group_size;
    struct optional_tune tune;
    struct optional_count seed, kernel, buckets, kv_cache;
    struct optional_real tolerance;
    struct pass_set disabled, dumped, chosen;
    bool eager, reference, no_eager, json, brief, help, version;

    setting_list sweeps, calibration;
    const char *compare, *sides, *report, *trace, *save_json;
    struct optional_real seconds;
    bool ablate, profile, compile_once, csv, dot, no_variants;
    bool inputs_are_samples, no_loss_scaling; /* no flag sets these: they are for variants */

    bool refit, follow_weights;
    name_list fixed;
    bool train, evaluate, no_libraries, deterministic; /* `train` is also set by what implies it */
    const char *loss, *optimizer;
    name_list frozen, trainable, fresh, outputs, gradients, parameters;
    struct training_options training;

    struct arena arena;
};

/* Reads a flag's value into its field of struct options. */
struct flag_value {
    const char *flag, *text;
    struct arena *arena;
    struct diag *diag;
};

typedef bool flag_parser(const struct flag_value *value, void *field);

struct flag {
    const char *name;
    const char *value_name; /* NULL for a switch */
    flag_parser *parse;
    size_t field;      /* offset in struct options */
    unsigned commands; /* bit i: command i takes it */
    bool needs_model;  /* a PLAN has it decided already */
    const char *help;
};

/* Ends with a NULL name. */
extern const struct flag flag_table[];

/* A failure is wrong usage. Release the options either way. They borrow the arguments. */
bool options_parse(int n_arguments, char **arguments, struct options *options, struct diag *diag);
void options_release(struct options *options);

/* Whether the training step is built with dynamic loss scaling. For `auto` that depends on the target. */
bool options_scale_loss(const struct options *options);

/* Whether the name ends as a model's does. Any other file is taken for a plan. */
bool path_is_model(const char *path);
bool path_ends_with(const char *path, const char *ending);
/* --quantize with --group-size. */
struct weight_format options_weight_format(const struct options *options);

#endif
