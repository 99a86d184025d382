/* Fills in a study: compiles and times a session's MODEL or PLAN, and variants of a MODEL. */
#ifndef COMPILER_CLI_MEASURE_H
#define COMPILER_CLI_MEASURE_H

#include "compiler/analysis/report/study.h"
#include "compiler/cli/session.h"

/* A variant that is still to be measured. */
struct recipe {
    struct options options;         /* borrows its lists */
    const char *settings, *without; /* as in struct variant */
    bool with_eager;
    bool weighs_casts; /* time it without its casts too, unless 16 bits have already won */
    bool uncached;     /* so that no stored tuning result is used */
    bool optional;     /* nobody asked for it, so it is dropped if it fails */
};

struct inquiry {
    struct session *session;
    struct study study;
    bool is_first;           /* of the command, which has one for each shape */
    struct session reloaded; /* the latest graph that was not the session's */
    struct options reloaded_options;
    struct session
        strict; /* holds the outputs of the session's graph in FP32, once an error has been measured */
    struct options strict_options;
};

/* Opens the session, and checks that the command's files can be written and replace nothing that it read. */
bool inquiry_prepare(struct session *session);
/* Starts the inquiry, after inquiry_prepare and once the session has its target. */
struct inquiry inquiry_open(struct session *session);
void inquiry_release(struct inquiry *inquiry);

/* Compiles and times the session itself, as the study's first variant. Its options are the recipe's. */
bool measure_first(struct inquiry *inquiry, const struct recipe *recipe, bool with_profile);
/* Adds the first variant's cold and cached compile times. */
bool measure_compiles(struct inquiry *inquiry);
/* Adds a variant, which holds the error if there is one. NULL for an optional one that failed. */
const struct variant *measure_variant(struct inquiry *inquiry, const struct recipe *recipe);
/* The launches of the session's plan, which are timed if its GPU is present. */
bool measure_launches(struct inquiry *inquiry);

/* Prints the rows, with their heading for the first shape only, and releases them. */
void inquiry_print_csv(const struct inquiry *inquiry, struct text *rows);
/* Writes the files of --report, --trace and --save-json, which gets the result. That is released. */
bool inquiry_write_files(struct inquiry *inquiry, json_t *result);

#endif
