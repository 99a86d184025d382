#include "compiler/cli/options.h"

#include "base/suggest.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/values.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    COMPILE = 1 << COMMAND_COMPILE,
    RUN = 1 << COMMAND_RUN,
    TRAIN = 1 << COMMAND_TRAIN,
    CHECK = 1 << COMMAND_CHECK,
    BENCH = 1 << COMMAND_BENCH,
    EXPLAIN = 1 << COMMAND_EXPLAIN,
    OPT = 1 << COMMAND_OPT,
    EVERY = USER_COMMANDS
};

enum { MOST_VARIANTS = 256, MOST_SECONDS = 3600 };

#define FIELD(name) offsetof(struct options, name)

/* clang-format off */
const struct flag flag_table[] = {
    /* name, value, parser, field, commands, needs a model, help */
    {"-o", "PLAN", parse_path, FIELD(output), COMPILE, false, "the plan to write"},
    {"--depfile", "FILE", parse_path, FIELD(depfile), COMPILE, false,
     "write the files that the plan depends on, for Make or Ninja"},
    {"--input", "NAME=FILE.npy", parse_setting, FIELD(inputs), EVERY, false,
     "an input's values; also the sample that ranges are probed on"},
    {"--entry", "NAME", parse_path, FIELD(entry), RUN | CHECK | BENCH | EXPLAIN, false,
     "the entry point (default: the first)"},
    {"--output-dir", "DIR", parse_path, FIELD(output_dir), RUN, false,
     "where each output goes, as NAME.npy (default: .)"},
    {"--eager", NULL, parse_switch, FIELD(eager), RUN | TRAIN | CHECK | EXPLAIN, true,
     "one layer at a time, without fusion"},
    {"--reference", NULL, parse_switch, FIELD(reference), RUN | TRAIN, true,
     "evaluate in float64 on the CPU"},
    {"--steps", "N", parse_count, FIELD(training.steps), TRAIN | CHECK, false,
     "take this many training steps; with --resume, this many more"},
    {"--epochs", "N", parse_count, FIELD(training.epochs), TRAIN, false, "the same in passes over the inputs"},
    {"--shuffle", NULL, parse_switch, FIELD(training.shuffle), TRAIN, false,
     "a new order of the rows in each epoch, from --seed"},
    {"--lr", "X", parse_real, FIELD(training.rate), TRAIN, false, "the learning rate (default: the optimizer's)"},
    {"--warmup", "N", parse_count, FIELD(training.warmup), TRAIN, false, "raise it linearly over the first N steps"},
    {"--schedule", "NAME", parse_schedule, FIELD(training.schedule), TRAIN, false,
     "after the warm-up: constant (default) or cosine"},
    {"--final-lr", "X", parse_real, FIELD(training.final_rate), TRAIN, false, "where the cosine ends (default: 0)"},
    {"--decay-steps", "N", parse_count, FIELD(training.decay_steps), TRAIN, false,
     "the step at which it ends (default: the run's last)"},
    {"--save", "FILE.safetensors", parse_path, FIELD(training.save), TRAIN, false,
     "write the state_dict here, and the rest to FILE.optimizer"},
    {"--save-every", "N", parse_count, FIELD(training.save_every), TRAIN, false,
     "save every N steps, beside at the end and on SIGINT or SIGTERM"},
    {"--resume", "FILE", parse_path, FIELD(training.resume), TRAIN, false,
     "continue from this checkpoint, by default to its run's end"},
    {"--log-every", "N", parse_count, FIELD(training.log_every), TRAIN, false,
     "print the loss every N steps (default: 1; 0 for never)"},
    {"--loss-csv", "FILE", parse_path, FIELD(training.loss_csv), TRAIN, false,
     "write each step's epoch, learning rate and loss"},
    {"--expect", "NAME=FILE.npy", parse_setting, FIELD(expected), CHECK, false,
     "compare an output with this file, not with the reference"},
    {"--tolerance", "X", parse_real, FIELD(tolerance), EVERY, false,
     "the relative error that check or --calibrate allows"},
    {"--sweep", "NAME[=A,B]", parse_sweep, FIELD(sweeps), BENCH, true,
     "time each precision, tune level, batch or other parameter"},
    {"--ablate", NULL, parse_switch, FIELD(ablate), BENCH, true, "time the model without each pass in turn"},
    {"--compile-once", NULL, parse_switch, FIELD(compile_once), BENCH, false, "skip the cold and the cached compile"},
    {"--profile", NULL, parse_switch, FIELD(profile), BENCH, false, "time each launch too, as --compare wants"},
    {"--compare", "FILE.json", parse_path, FIELD(compare), BENCH, false,
     "compare with an earlier --json; a second .json may be the MODEL"},
    {"--sides", "FILE.json", parse_path, FIELD(sides), BENCH, false,
     "show a framework's times beside the plan's, as Python's mpc.bench does"},
    {"--seconds", "X", parse_real, FIELD(seconds), BENCH | EXPLAIN, false, "how long each steady state is timed"},
    {"--report", "FILE.html", parse_path, FIELD(report), BENCH | EXPLAIN, false,
     "write a page with charts and the annotated source"},
    {"--trace", "FILE.json", parse_path, FIELD(trace), BENCH | EXPLAIN, false, "write the launches as a Chrome trace"},
    {"--no-eager", NULL, parse_switch, FIELD(no_eager), BENCH, false, "skip the eager baseline"},
    {"--json", NULL, parse_switch, FIELD(json), BENCH | EXPLAIN, false, "print JSON"},
    {"--save-json", "FILE", parse_path, FIELD(save_json), BENCH | EXPLAIN, false, "also write the JSON to this file"},
    {"--csv", NULL, parse_switch, FIELD(csv), BENCH | EXPLAIN, false, "print CSV"},
    {"--dot", NULL, parse_switch, FIELD(dot), EXPLAIN, false, "print the launches as a Graphviz graph"},
    {"--no-variants", NULL, parse_switch, FIELD(no_variants), EXPLAIN, false, "time no other batches or precisions"},
    {"--brief", NULL, parse_switch, FIELD(brief), EXPLAIN, false, "one line for each launch"},
    {"--kernel", "N", parse_count, FIELD(kernel), EXPLAIN, false, "print the source of launch N's kernel"},
    {"--target", "TARGET", parse_target, FIELD(target), EVERY | OPT, false,
     "sm_90, a list like sm_80,sm_90, or host (default: the GPU present)"},
    {"--seed", "N", parse_count, FIELD(seed), EVERY, false,
     "for weights and inputs that are not given (default: 0)"},
    {"--weights", "FILE", parse_path, FIELD(weights), EVERY, true, "a safetensors file or its shard index"},
    {"--kv-cache", "N", parse_count, FIELD(kv_cache), EVERY, true, "keep an ONNX model's past and present as state, with room for N tokens"},
    {"--operators", "FILE.net", parse_path, FIELD(operators), EVERY, true,
     "blocks that define operators of an ONNX model"},
    {"--set", "NAME=VALUE", parse_setting, FIELD(settings), EVERY, true,
     "a model parameter: batch=8, a list batch=1,8,32, or a range seq=1..512"},
    {"--buckets", "N", parse_count, FIELD(buckets), EVERY, true, "how many programs serve the ranges (default: mpc chooses)"},
    {"--precision", "NAME", parse_precision, FIELD(precision), EVERY | OPT, true,
     "auto (default), fp32, tf32, fp16, bf16 or fp8"},
    {"--quantize", "TYPE", parse_quantize, FIELD(quantize), EVERY | OPT, true,
     "store the weights of matmuls in fp8, int8 or int4"},
    {"--group-size", "N", parse_count, FIELD(group_size), EVERY | OPT, true,
     "weights for each scale; 0 for a channel (default: 32 for int4, else 0)"},
    {"--calibrate", "NAME=FILE.npy", parse_setting, FIELD(calibration), EVERY, true,
     "widen layers until auto or fp8 meets --tolerance on these rows"},
    {"--train", NULL, parse_switch, FIELD(train), EVERY, true, "the whole training step, from the train block"},
    {"--loss", "NAME", parse_path, FIELD(loss), EVERY, true, "mse or cross_entropy, in place of that block's"},
    {"--optimizer", "CALL", parse_path, FIELD(optimizer), EVERY, true, "the same, such as 'sgd(lr=0.1,momentum=0.9)'"},
    {"--outputs", "NAME[,NAME]", parse_names, FIELD(outputs), EVERY, true,
     "a training step gives these outputs too, after its loss"},
    {"--evaluate", NULL, parse_switch, FIELD(evaluate), COMPILE, true,
     "add the entry `evaluate`: inference on the step's live weights"},
    {"--freeze", "LAYER[,LAYER]", parse_names, FIELD(frozen), EVERY, true, "do not train these layers"},
    {"--trainable", "NAME[,NAME]", parse_names, FIELD(trainable), EVERY, true,
     "train these tensors, of which an ONNX file does not say"},
    {"--gradients", "INPUT[,INPUT]", parse_names, FIELD(gradients), COMPILE, true,
     "make the entries forward and backward, for these gradients"},
    {"--parameters", "INPUT[,INPUT]", parse_names, FIELD(parameters), COMPILE, true,
     "with --gradients: the inputs that are weights or buffers"},
    {"--fresh", "LAYER[,LAYER]", parse_names, FIELD(fresh), EVERY, true,
     "initialise these layers whatever --weights holds: a new head"},
    {"--refit", NULL, parse_switch, FIELD(refit), EVERY, true, "let the plan take other weights, with no new compile"},
    {"--follow-weights", NULL, parse_switch, FIELD(follow_weights), EVERY, true,
     "the same, and let it notice changes to weights on the GPU"},
    {"--fixed", "LAYER[,LAYER]", parse_names, FIELD(fixed), EVERY, true, "with those two, keep these layers' weights"},
    {"--no-libraries", NULL, parse_switch, FIELD(no_libraries), EVERY, true,
     "use only mpc's own kernels, so that the plan needs no cuDNN or cuBLASLt"},
    {"--deterministic", NULL, parse_switch, FIELD(deterministic), EVERY, true,
     "equal inputs give equal bits, in every run"},
    {"--tune", "LEVEL", parse_tune, FIELD(tune), EVERY, true,
     "time candidates on the GPU: off, fast (default) or full"},
    {"--tuning", "FILE", parse_path, FIELD(tuning), EVERY, true,
     "keep tuning results in this file, not in the cache"},
    {"--disable", "PASS[,PASS]", parse_disabled_passes, FIELD(disabled), EVERY | OPT, true, "switch passes off"},
    {"--dump-after", "PASS[,PASS]", parse_dumped_passes, FIELD(dumped), COMPILE, true,
     "print the graph after these passes; also source or all"},
    {"--pass", "PASS[,PASS]", parse_chosen_passes, FIELD(chosen), OPT, true, "the passes to run (default: none)"},
    {"--help", NULL, parse_switch, FIELD(help), EVERY | OPT, false, "print this help; also -h"},
    {"--version", NULL, parse_switch, FIELD(version), EVERY | OPT, false, "print the version"},
    {NULL},
};
/* clang-format on */

/* At most one of each row may be given. */
static const char *const exclusive_flags[][7] = {
    {"--eager", "--reference"},     {"--json", "--csv", "--dot", "--brief", "--kernel", "--compare"},
    {"--kernel", "--report"},       {"--kernel", "--trace"},
    {"--sweep", "--compare"},       {"--ablate", "--compare"},
    {"--calibrate", "--reference"}, {"--steps", "--epochs"},
    {"--kernel", "--save-json"},    {"--sweep", "--sides"},
    {"--ablate", "--sides"},        {"--quantize", "--calibrate"},
    {"--quantize", "--eager"},      {"--quantize", "--reference"}};

struct parser {
    char **next, **end;
    bool given[COUNT_OF(flag_table)];
    LIST(const char *) words; /* the arguments that are not options */
    struct options *options;
    struct diag *diag;
};

bool path_ends_with(const char *path, const char *ending)
{
    size_t length = strlen(path);
    return length >= strlen(ending) && !strcasecmp(path + length - strlen(ending), ending);
}

bool path_is_model(const char *path)
{
    return path_ends_with(path, ".net") || path_ends_with(path, ".onnx") || path_ends_with(path, ".ir");
}

/* The table's last row, which has no name, for an unknown one. */
static const struct flag *find_flag(const char *name)
{
    const struct flag *flag = flag_table;
    while (flag->name && strcmp(flag->name, name) != 0)
        flag++;
    return flag;
}

static bool refuse_flag(const char *name, struct diag *diag)
{
    struct suggestion suggestion = {.word = name};
    for (const struct flag *flag = flag_table; flag->name; flag++)
        suggestion_offer(&suggestion, flag->name);
    if (!strcmp(name, "--output"))
        return diag_error(diag, "unknown option '%s'; did you mean '-o' or '--output-dir'?", name);
    return diag_error(diag, "unknown option '%s'%s", name, suggestion_hint(&suggestion).text);
}

static bool parse_flag(struct parser *parser, const char *argument)
{
    struct arena *arena = &parser->options->arena;
    size_t length = strcspn(argument, "=");
    const char *name = strcmp(argument, "-h") ? arena_copy(arena, argument, length) : "--help";
    const char *text = argument[length] ? argument + length + 1 : NULL;
    const struct flag *flag = find_flag(name);
    if (!flag->name)
        return refuse_flag(name, parser->diag);
    if (!flag->value_name && text)
        return diag_error(parser->diag, "%s takes no value", name);
    if (flag->value_name && !text && parser->next < parser->end && strncmp(*parser->next, "--", 2) != 0)
        text = *parser->next++;
    if (flag->value_name && (!text || !*text))
        return diag_error(parser->diag, "%s needs a value: %s %s", name, name, flag->value_name);
    parser->given[flag - flag_table] = true;
    return flag->parse(&(struct flag_value){name, text, arena, parser->diag},
                       (char *)parser->options + flag->field);
}

static bool split_arguments(struct parser *parser)
{
    bool only_words = false;
    while (parser->next < parser->end) {
        const char *argument = *parser->next++;
        if (only_words || argument[0] != '-' || !argument[1])
            LIST_PUSH(parser->words, argument);
        else if (!strcmp(argument, "--"))
            only_words = true;
        else if (!parse_flag(parser, argument))
            return false;
    }
    return true;
}

/* The first word is a command, or else the model to compile if it looks like a file. */
static bool find_command(const char *word, struct options *options, struct diag *diag)
{
    struct suggestion suggestion = {.word = word};
    for (int id = 0; id < COMMAND_COUNT; id++) {
        if (!strcmp(word, command_table[id].name)) {
            options->command = (enum command_id)id;
            options->command_named = true;
            return true;
        }
        suggestion_offer(&suggestion, command_table[id].name);
    }
    return strpbrk(word, "./") || (!suggestion.best && access(word, F_OK) == 0) ||
           diag_error(diag, "unknown command '%s'%s", word, suggestion_hint(&suggestion).text);
}

static bool assign_words(struct parser *parser)
{
    struct options *options = parser->options;
    const char **words = parser->words.items;
    size_t next = 0, count = parser->words.count;
    if (next < count && !strcmp(words[next], "help")) {
        options->help = true;
        next++;
    }
    if (next < count && !find_command(words[next], options, parser->diag))
        return false;
    next += options->command_named;
    if (options->help || options->version)
        return true;
    bool takes_plan = options->command != COMMAND_COMPILE && options->command != COMMAND_OPT;
    const char *operand = takes_plan ? "MODEL or PLAN" : "MODEL";
    if (next >= count)
        return diag_error(parser->diag, "no %s is given", operand);
    if (next + 1 < count)
        return diag_error(parser->diag, "expected one %s, found '%s' and '%s'", operand, words[next],
                          words[next + 1]);
    options->path = words[next];
    options->is_model = !takes_plan || path_is_model(options->path);
    return true;
}

static bool refuse_for_command(const struct flag *flag, enum command_id command, struct diag *diag)
{
    struct text owners = {0};
    for (int id = 0; id < COMMAND_COUNT; id++)
        if (flag->commands & 1u << id)
            text_format(&owners, "%s%s", owners.length ? ", " : "", command_table[id].name);
    diag_error(diag, "%s is not an option of %s, but of: %s", flag->name, command_table[command].name,
               text_string(&owners));
    text_release(&owners);
    return false;
}

static bool check_flags(const struct parser *parser)
{
    const struct options *options = parser->options;
    for (const struct flag *flag = flag_table; flag->name; flag++) {
        if (!parser->given[flag - flag_table])
            continue;
        if (!(flag->commands & 1u << options->command))
            return refuse_for_command(flag, options->command, parser->diag);
        if (flag->needs_model && !options->is_model)
            return diag_error(parser->diag, "%s needs a MODEL (.net or .onnx), and '%s' is taken for a PLAN",
                              flag->name, options->path);
    }
    for (size_t i = 0; i < COUNT_OF(exclusive_flags); i++) {
        const char *first = NULL;
        for (const char *const *name = exclusive_flags[i]; *name; name++) {
            if (!parser->given[find_flag(*name) - flag_table])
                continue;
            if (first)
                return diag_error(parser->diag, "%s and %s cannot be used together", first, *name);
            first = *name;
        }
    }
    return true;
}

static bool check_measuring(const struct options *options, struct diag *diag)
{
    bool sweeps_precision = false;
    double n_variants = 1;
    for (size_t i = 0; i < options->sweeps.count; i++) {
        int n_values = 1;
        for (const char *c = options->sweeps.items[i].value; *c; c++)
            n_values += *c == ',';
        n_variants *= n_values;
        sweeps_precision |= !strcmp(options->sweeps.items[i].name, "precision");
    }
    if (n_variants > MOST_VARIANTS)
        return diag_error(diag, "--sweep gives %.0f variants, and the limit is %d", n_variants,
                          MOST_VARIANTS);
    if (options->tolerance.given && options->command != COMMAND_CHECK && !options->calibration.count &&
        options->precision != PRECISION_FP8)
        return diag_error(diag, "--tolerance needs --calibrate NAME=FILE.npy, the data to meet it on");
    if (options->calibration.count &&
        ((options->precision != PRECISION_AUTO && options->precision != PRECISION_FP8) || sweeps_precision ||
         options->train))
        return diag_error(diag, "--calibrate is for inference with --precision auto or fp8");
    if (options->group_size.given && !options->quantize.narrows)
        return diag_error(diag, "--group-size needs --quantize");
    if (options->seconds.given && (options->seconds.value <= 0 || options->seconds.value > MOST_SECONDS))
        return diag_error(diag, "--seconds takes more than 0 and at most %d", MOST_SECONDS);
    if (options->compare && path_ends_with(options->path, ".json") && (options->report || options->trace))
        return diag_error(diag, "--report and --trace need a MODEL or PLAN, not two results");
    if (options->compare && path_ends_with(options->path, ".json") && (options->sides || options->save_json))
        return diag_error(diag, "--sides and --save-json need a MODEL or PLAN, not two results");
    return true;
}

static bool check_required(const struct options *options, struct diag *diag)
{
    bool dumping = options->dumped.source || options->dumped.passes;
    if (options->command == COMMAND_COMPILE && !options->output && !dumping)
        return diag_error(diag, "compiling needs -o PLAN");
    if (options->depfile && (!options->output || !strcmp(options->depfile, options->output)))
        return diag_error(diag, "--depfile needs -o PLAN, with another name");
    if (options->command == COMMAND_CHECK && !options->is_model && !options->expected.count)
        return diag_error(diag, "a PLAN has no reference: give --expect NAME=FILE.npy, or check its MODEL");
    const struct training_options *training = &options->training;
    if (options->command == COMMAND_CHECK && training->steps.given &&
        (!options->train || options->expected.count || !training->steps.value))
        return diag_error(diag, "check takes --steps of at least 1, with --train and without --expect");
    if (options->command == COMMAND_TRAIN && !training->steps.given && !training->epochs.given &&
        !training->resume)
        return diag_error(diag, "training needs --steps N or --epochs N");
    if (options->gradients.count ? options->train || options->calibration.count
                                 : options->parameters.count > 0)
        return diag_error(diag, "--parameters needs --gradients, which excludes --train and --calibrate");
    if (training->save_every.given && !training->save)
        return diag_error(diag, "--save-every needs --save FILE.safetensors");
    return true;
}

bool options_parse(int n_arguments, char **arguments, struct options *options, struct diag *diag)
{
    *options = (struct options){0};
    struct parser parser = {
        .next = arguments, .end = arguments + n_arguments, .options = options, .diag = diag};
    bool parsed = split_arguments(&parser) && assign_words(&parser);
    free(parser.words.items);
    if (!parsed || options->help || options->version)
        return parsed;
    options->train |= options->command == COMMAND_TRAIN || options->loss || options->optimizer ||
                      options->frozen.count || options->trainable.count || options->outputs.count ||
                      options->evaluate;
    return check_flags(&parser) && check_required(options, diag) && check_measuring(options, diag);
}

void options_release(struct options *options)
{
    free(options->settings.items);
    free(options->inputs.items);
    free(options->expected.items);
    free(options->sweeps.items);
    free(options->calibration.items);
    free(options->frozen.items);
    free(options->trainable.items);
    free(options->gradients.items);
    free(options->parameters.items);
    free(options->fresh.items);
    free(options->fixed.items);
    free(options->outputs.items);
    arena_release(&options->arena);
}

/* A target that cannot be used is reported when the session chooses it. */
static bool target_lacks_bf16(const char *name)
{
    struct target target;
    struct diag ignored = {0};
    bool lacks = target_resolve(name, &target, &ignored) && !target_has(&target, GPU_BF16);
    diag_clear(&ignored);
    return lacks;
}

bool options_scale_loss(const struct options *options)
{
    if (!options->train || options->no_loss_scaling)
        return false;
    return options->precision == PRECISION_FP16 ||
           (options->precision == PRECISION_AUTO && !options->reference &&
            target_lacks_bf16(options->target));
}

struct weight_format options_weight_format(const struct options *options)
{
    struct weight_format format = options->quantize;
    if (options->group_size.given)
        format.group = (int64_t)MIN(options->group_size.value, MAX_ELEMENTS);
    return format;
}
