/* The launches of an argsort.
 *
 * A merge sort (sort.cuh) takes one launch for rows that fit a block. In longer ones, blocks sort spans and
 * keep the first `count` of each. If that leaves few, they are sorted again in the same way. Otherwise each
 * further launch merges the runs in pairs. Where that would take many launches, a radix sort does all of it
 * (radix.cuh). Before either, a radix select shortens the rows of a top-k, unless k is so small that sorting
 * spans costs no more. */
#include "compiler/codegen/dedicated/dedicated.h"
#include "elements.cuh.h"
#include "radix.cuh.h"
#include "sort.cuh.h"

#include <math.h>

enum { ITEMS_TYPE = -1, USUAL_ITEMS = 8, FEWEST_ITEMS = 4 };
/* Sorting again pays if a pass leaves no more than one item in so many. */
enum { WORTHWHILE_SHRINKAGE = 4 };
enum {
    DIGITS = 256,
    WARP_COUNTS_BYTES = 4 * DIGITS * STAGE_THREADS / 32,
    RADIX_RESIDENT = 3,
    TABLE_SCRATCH = 2
};
/* With more, a thread spills registers. */
enum { RADIX_ITEMS = 12 };
enum {
    FEWEST_SELECTED = 17,
    SHORTEST_SELECTED_ROW = 1024,
    LONGEST_LONE_SPAN = 1 << 15,
    SELECTING_RESIDENT = 4
};

struct sort {
    const struct node *node;
    const struct kernel_context *context;
    struct dedicated_launches *launches;
    int64_t rows, length; /* of what the next pass reads */
    bool is_wide;
    int n_passes; /* so far */
};

/* As in sort.cuh. */
struct sort_pass {
    int64_t items, span, spans, kept, result_length;
    bool is_last;
};

static int64_t power_of_two_from(int64_t least)
{
    int64_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}

static int64_t most_items(const struct sort *sort)
{
    return sort->is_wide ? USUAL_ITEMS : 2 * USUAL_ITEMS;
}

static int tile_bytes(const struct sort *sort, int64_t items)
{
    return (int)round_up((STAGE_THREADS * items / 16 * 17 + 1) * (sort->is_wide ? 12 : 8), 16);
}

static struct kernel_operand scratch_operand(const struct sort *sort, int number, int64_t row_bytes,
                                             bool written)
{
    uint64_t bytes = (uint64_t)(sort->rows * row_bytes), *size = &sort->launches->scratch_bytes[number];
    *size = MAX(*size, bytes);
    return (struct kernel_operand){OPERAND_SCRATCH, .written = written, .bytes = bytes, .number = number};
}

static struct kernel_operand source_of(const struct sort *sort)
{
    return sort->n_passes
               ? scratch_operand(sort, (sort->n_passes - 1) % 2, sort->length * (8 << sort->is_wide), false)
               : tensor_operand(sort->node->inputs[0], false);
}

static struct kernel_operand destination_of(const struct sort *sort, struct sort_pass pass)
{
    return pass.is_last
               ? tensor_operand(sort->node, true)
               : scratch_operand(sort, sort->n_passes % 2, pass.result_length * (8 << sort->is_wide), true);
}

static const char *declare_pass(const struct sort *sort, struct sort_pass pass)
{
    return arena_format(sort->context->arena,
                        "    const struct sort_pass pass = {%d, %d, %d, %d, %d, %d, %d, %d, %lld, %d, %d};\n",
                        sort->n_passes ? ITEMS_TYPE : (int)sort->node->inputs[0]->type.dtype, sort->is_wide,
                        (int)sort->node->attributes.sort.descending, pass.is_last, (int)pass.items,
                        (int)sort->rows, (int)sort->length, (int)pass.result_length, (long long)pass.span,
                        (int)pass.spans, (int)pass.kept);
}

/* One that keeps the first `count` of each span. */
static struct sort_pass pass_over_spans(const struct sort *sort, int64_t items, int64_t span)
{
    int64_t spans = divide_up(sort->length, span), kept = MIN(span, sort->node->attributes.sort.count);
    return (struct sort_pass){items, span, spans, kept,
                              (spans - 1) * kept + MIN(kept, sort->length - (spans - 1) * span)};
}

/* Sorts or merges spans. Returns the length of the runs that it leaves. */
static int64_t add_pass(struct sort *sort, bool merges, int64_t items, int64_t span)
{
    struct arena *arena = sort->context->arena;
    struct sort_pass pass = pass_over_spans(sort, items, span);
    int64_t spans = pass.spans, kept = pass.kept, tile = STAGE_THREADS * items;
    pass.is_last = spans == 1;
    struct kernel kernel = {
        .libraries = {elements_cuh, sort_cuh},
        .operands = (struct kernel_operand[]){source_of(sort), destination_of(sort, pass)},
        .n_operands = 2,
        .blocks = (uint32_t)(merges ? sort->rows * spans * divide_up(kept, tile)
                                    : divide_up(sort->rows * spans, tile / span)),
        .threads = STAGE_THREADS,
        .pool_bytes = tile_bytes(sort, items),
        .schedule =
            arena_format(arena, "dedicated kernel: %s spans of %lld, and keeps %lld of each",
                         merges ? "merges the halves of" : "sorts", (long long)span, (long long)kept)};
    add_dedicated_launch(sort->launches, sort->context, kernel,
                         arena_format(arena, "%s    %s(pass, p0, p1, pool, BLOCK);\n",
                                      declare_pass(sort, pass), merges ? "merge_spans" : "sort_spans"));
    sort->length = pass.result_length;
    sort->n_passes++;
    return kept;
}

static int64_t usual_items(const struct sort *sort)
{
    int64_t filling = (int64_t)sort->context->multiprocessors * STAGE_THREADS * USUAL_ITEMS;
    return sort->rows * sort->length >= filling ? USUAL_ITEMS : FEWEST_ITEMS;
}

/* The longest span saves a launch, unless a top-k shrinks its rows anyway. */
static int64_t span_to_sort(const struct sort *sort)
{
    int64_t usual = (int64_t)STAGE_THREADS * USUAL_ITEMS, longest = STAGE_THREADS * most_items(sort);
    bool shrinks =
        sort->length > longest && sort->node->attributes.sort.count * 4 * WORTHWHILE_SHRINKAGE <= usual;
    return MIN(power_of_two_from(sort->length), shrinks ? usual : longest);
}

static void add_merge_sort(struct sort *sort)
{
    int64_t span, run;
    do {
        span = span_to_sort(sort);
        run = add_pass(sort, false, MIN(MAX(span / STAGE_THREADS, usual_items(sort)), span), span);
    } while (sort->length > run && WORTHWHILE_SHRINKAGE * run <= span);
    while (sort->length > run)
        run = add_pass(sort, true, usual_items(sort), 2 * run);
}

/* 0 where a radix select does not pay. A span is several times what it keeps, and no longer than filling the
 * GPU needs. */
static int64_t span_to_select(const struct sort *sort)
{
    int64_t count = sort->node->attributes.sort.count, tile = STAGE_THREADS * most_items(sort);
    int64_t share = sort->rows * sort->length / sort->context->multiprocessors;
    int64_t shortest = MAX(WORTHWHILE_SHRINKAGE * count,
                           usual_items(sort) == USUAL_ITEMS ? SHORTEST_SELECTED_ROW : tile + 1);
    int64_t least = MAX(MAX(WORTHWHILE_SHRINKAGE * count, tile), share / SELECTING_RESIDENT);
    int64_t span = divide_up(sort->length, MAX(sort->length / least, 1));
    bool pays = !sort->is_wide && count >= FEWEST_SELECTED && sort->length >= shortest &&
                span <= MAX(LONGEST_LONE_SPAN, share);
    return pays ? span : 0;
}

static void add_selection(struct sort *sort, int64_t span)
{
    struct arena *arena = sort->context->arena;
    const struct type *x = &sort->node->inputs[0]->type;
    struct sort_pass pass =
        pass_over_spans(sort, MIN(divide_up(span, STAGE_THREADS), most_items(sort)), span);
    unsigned bytes = 0xFF00 >> dtype_size(x->dtype) & 0xFF;
    for (int byte = 0; (x->dims[x->rank - 1] - 1) >> 8 * byte; byte++)
        bytes |= 1u << byte;
    struct kernel kernel = {
        .libraries = {elements_cuh, sort_cuh, radix_cuh},
        .operands = (struct kernel_operand[]){source_of(sort), destination_of(sort, pass)},
        .n_operands = 2,
        .blocks = (uint32_t)(sort->rows * pass.spans),
        .threads = STAGE_THREADS,
        .resident = SELECTING_RESIDENT,
        .pool_bytes = 4 * (DIGITS + 16),
        .schedule = arena_format(arena, "dedicated kernel: selects %lld of each span of %lld",
                                 (long long)pass.kept, (long long)span)};
    add_dedicated_launch(sort->launches, sort->context, kernel,
                         arena_format(arena, "%s    select_spans(pass, %#x, p0, p1, pool, BLOCK);\n",
                                      declare_pass(sort, pass), bytes));
    sort->length = pass.result_length;
    sort->n_passes++;
}

/* The spans are as long as makes all blocks run at once. */
static void add_radix_pass(struct sort *sort, int byte)
{
    const struct kernel_context *context = sort->context;
    int64_t items = MIN(most_items(sort), RADIX_ITEMS),
            at_once = (int64_t)RADIX_RESIDENT * context->multiprocessors;
    int64_t span = round_up(divide_up(sort->length, MAX(at_once / sort->rows, 1)), STAGE_THREADS * items);
    struct sort_pass pass = {items,
                             span,
                             divide_up(sort->length, span),
                             0,
                             byte == 7 ? sort->node->attributes.sort.count : sort->length,
                             byte == 7};
    int64_t table_bytes = (pass.spans + 1) * DIGITS * 4;
    struct kernel_operand operands[] = {
        source_of(sort), scratch_operand(sort, TABLE_SCRATCH, table_bytes, true), destination_of(sort, pass)};
    const char *declaration = declare_pass(sort, pass);
    struct kernel counting = {.libraries = {elements_cuh, sort_cuh, radix_cuh},
                              .operands = operands,
                              .n_operands = 2,
                              .blocks = (uint32_t)(sort->rows * pass.spans),
                              .threads = STAGE_THREADS,
                              .resident = RADIX_RESIDENT,
                              .pool_bytes = WARP_COUNTS_BYTES,
                              .schedule = "dedicated kernel: counts the digits of a radix sort"};
    add_dedicated_launch(sort->launches, context, counting,
                         arena_format(context->arena, "%s    count_digits(pass, %d, p0, p1, pool, BLOCK);\n",
                                      declaration, byte));

    struct kernel summing = counting;
    summing.operands = operands + 1;
    summing.n_operands = 1;
    summing.blocks = (uint32_t)(sort->rows * DIGITS);
    summing.schedule = "dedicated kernel: sums the counts of a radix sort";
    add_dedicated_launch(
        sort->launches, context, summing,
        arena_format(context->arena, "    sum_counts(%d, p0, pool, BLOCK);\n", (int)pass.spans));

    struct kernel moving = counting;
    operands[1].written = false;
    moving.n_operands = 3;
    moving.pool_bytes += tile_bytes(sort, items);
    moving.schedule = "dedicated kernel: moves the items of a radix sort";
    add_dedicated_launch(sort->launches, context, moving,
                         arena_format(context->arena,
                                      "%s    move_by_digit(pass, %d, p0, p1, p2, pool, BLOCK);\n",
                                      declaration, byte));
    sort->n_passes++;
}

/* An estimate, in the time that it takes to read and write all items once. Sorting the spans takes a few of
 * those, and after the runs have reached `count`, the remaining merges take about one together. */
static bool radix_sort_pays(const struct sort *sort, int n_bytes)
{
    static const double span_passes = 2.5, digit_passes = 1.6, items_per_launch = 5e5, items_per_table = 5e4;
    double span = (double)(STAGE_THREADS * most_items(sort)),
           count = (double)sort->node->attributes.sort.count;
    double launch = items_per_launch / (double)(sort->rows * sort->length);
    double merges = ceil(log2((double)sort->length / span)),
           whole_merges = fmin(merges, log2(count / span) + 1);
    return merges > 0 && sort->length <= MAX_ELEMENTS / 2 &&
           n_bytes * (digit_passes + items_per_table / (double)sort->length + 3 * launch) <
               span_passes + whole_merges + (merges + 1) * launch;
}

void generate_argsort(const struct node *node, const struct kernel_context *context,
                      struct dedicated_launches *launches)
{
    const struct type *x = &node->inputs[0]->type;
    int64_t length = x->dims[x->rank - 1];
    int n_bytes = (int)dtype_size(x->dtype);
    struct sort sort = {node, context, launches, type_count(x) / length, length, n_bytes == 8};
    for (int64_t span; (span = span_to_select(&sort));)
        add_selection(&sort, span);
    /* A radix sort keeps ties in the order that it finds, which a selection has lost. */
    if (sort.n_passes || !radix_sort_pays(&sort, n_bytes)) {
        add_merge_sort(&sort);
        return;
    }
    for (int byte = 8 - n_bytes; byte < 8; byte++)
        add_radix_pass(&sort, byte);
}
