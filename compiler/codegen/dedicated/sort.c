/* The launches of an argsort; sort.cuh has their code. Rows that fit a block take one. In longer ones, blocks
 * sort spans and keep the first `count` of each. If that leaves few, they are sorted again in the same way.
 * Otherwise each further launch merges the runs in pairs. */
#include "compiler/codegen/dedicated/dedicated.h"
#include "elements.cuh.h"
#include "sort.cuh.h"

enum { ITEMS_TYPE = -1, USUAL_ITEMS = 8, FEWEST_ITEMS = 4 };
/* Sorting again pays if a pass leaves no more than one item in so many. */
enum { WORTHWHILE_SHRINKAGE = 4 };

struct sort {
    const struct node *node;
    const struct kernel_context *context;
    struct dedicated_launches *launches;
    int64_t rows, length; /* of what the next pass reads */
    bool is_wide;
};

struct sort_pass {
    bool merges;
    int64_t items, span;
};

static int64_t power_of_two_from(int64_t least)
{
    int64_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}

static struct kernel_operand scratch_operand(const struct sort *sort, int pass, int64_t length, bool written)
{
    uint64_t bytes = (uint64_t)(sort->rows * length) * (sort->is_wide ? 16 : 8);
    uint64_t *size = &sort->launches->scratch_bytes[pass % 2];
    *size = MAX(*size, bytes);
    return (struct kernel_operand){OPERAND_SCRATCH, .written = written, .bytes = bytes, .number = pass % 2};
}

/* Returns the length of the runs that it leaves. */
static int64_t add_pass(struct sort *sort, struct sort_pass pass)
{
    const struct node *node = sort->node, *x = node->inputs[0];
    int number = sort->launches->count;
    int64_t spans = divide_up(sort->length, pass.span), kept = MIN(pass.span, node->attributes.sort.count);
    int64_t length = (spans - 1) * kept + MIN(kept, sort->length - (spans - 1) * pass.span);
    int64_t tile = STAGE_THREADS * pass.items;
    struct kernel_operand operands[] = {
        number ? scratch_operand(sort, number - 1, sort->length, false) : tensor_operand(x, false),
        spans > 1 ? scratch_operand(sort, number, length, true) : tensor_operand(node, true)};
    struct kernel kernel = {
        .libraries = {elements_cuh, sort_cuh},
        .operands = operands,
        .n_operands = COUNT_OF(operands),
        .blocks = (uint32_t)(pass.merges ? sort->rows * spans * divide_up(kept, tile)
                                         : divide_up(sort->rows * spans, tile / pass.span)),
        .threads = STAGE_THREADS,
        .pool_bytes = (int)round_up((tile / 16 * 17 + 1) * (sort->is_wide ? 12 : 8), 16),
        .schedule = arena_format(
            sort->context->arena, "dedicated kernel: %s spans of %lld, and keeps %lld of each",
            pass.merges ? "merges the halves of" : "sorts", (long long)pass.span, (long long)kept)};
    add_dedicated_launch(
        sort->launches, sort->context, kernel,
        arena_format(sort->context->arena,
                     "    const struct sort_pass pass = {%d, %d, %d, %d, %d, %d, %d, %d, %lld, %d, %d};\n"
                     "    %s(pass, p0, p1, pool, BLOCK);\n",
                     number ? ITEMS_TYPE : (int)x->type.dtype, sort->is_wide,
                     (int)node->attributes.sort.descending, spans == 1, (int)pass.items, (int)sort->rows,
                     (int)sort->length, (int)length, (long long)pass.span, (int)spans, (int)kept,
                     pass.merges ? "merge_spans" : "sort_spans"));
    sort->length = length;
    return kept;
}

static bool fills_gpu(const struct sort *sort)
{
    return sort->rows * sort->length >= (int64_t)sort->context->multiprocessors * STAGE_THREADS * USUAL_ITEMS;
}

/* The longest span saves a launch, unless a top-k shrinks its rows anyway. */
static struct sort_pass sorting_pass(const struct sort *sort)
{
    int64_t usual = (int64_t)STAGE_THREADS * USUAL_ITEMS, longest = sort->is_wide ? usual : 2 * usual;
    bool shrinks =
        sort->length > longest && 4 * WORTHWHILE_SHRINKAGE * sort->node->attributes.sort.count <= usual;
    int64_t span = MIN(power_of_two_from(sort->length), shrinks ? usual : longest);
    int64_t items = MAX(span / STAGE_THREADS, fills_gpu(sort) ? USUAL_ITEMS : FEWEST_ITEMS);
    return (struct sort_pass){false, MIN(items, span), span};
}

void generate_argsort(const struct node *node, const struct kernel_context *context,
                      struct dedicated_launches *launches)
{
    const struct type *x = &node->inputs[0]->type;
    int64_t length = x->dims[x->rank - 1], run;
    struct sort sort = {node, context, launches, type_count(x) / length, length, dtype_size(x->dtype) == 8};
    struct sort_pass pass;
    do {
        pass = sorting_pass(&sort);
        run = add_pass(&sort, pass);
    } while (sort.length > run && WORTHWHILE_SHRINKAGE * run <= pass.span);
    while (sort.length > run)
        run =
            add_pass(&sort, (struct sort_pass){true, fills_gpu(&sort) ? USUAL_ITEMS : FEWEST_ITEMS, 2 * run});
}
