/* The schedule of attention over a cache: a few queries, and keys that are read up to a length known at run
 * time. cache_attention.cuh has the arithmetic, and the graph gives the operands. So a rotary embedding of
 * the queries is computed here, and the cache may have any type and layout. */
#include "cache_attention.cuh.h"
#include "compiler/codegen/loops/decoding.h"
#include "compiler/codegen/loops/members.h"
#include "compiler/codegen/loops/strided.h"
#include "elements.cuh.h"

enum { QUERY, KEY, VALUE };
/* These keep a thread within its registers, and the warps' parts within shared memory. */
enum { MOST_QUERIES = 8, MOST_QUERY_LANES = 128, MOST_SPLITS = 32 };

struct attention {
    struct emitter emitter;
    const struct node *node;
    int64_t n_keys, all_queries;          /* the second are those that share a head of keys */
    int64_t queries, lanes, keys, splits; /* as in cache_attention.cuh */
    int64_t n_tasks;                      /* sets of queries, each of which has `splits` blocks */
    const struct index *thread, *task, *split, *entry, *head, *first_query;
};

static bool is_stored_wide(const struct node *keys)
{
    while ((keys = node_under_views(keys))->op == OP_COPY)
        keys = keys->inputs[0];
    return dtype_bits(keys->type.dtype) > 16;
}

static void choose_shape(struct attention *job, int multiprocessors)
{
    const int64_t *q = job->node->inputs[QUERY]->type.dims, *v = job->node->inputs[VALUE]->type.dims;
    job->n_keys = v[2];
    job->all_queries = q[1] / v[1] * q[2];
    for (job->lanes = 1; DECODING_VECTOR * job->lanes < MAX(q[3], v[3]);)
        job->lanes *= 2;
    int64_t sets = divide_up(job->all_queries, MIN(MOST_QUERIES, MOST_QUERY_LANES / job->lanes));
    job->queries = divide_up(job->all_queries, sets);
    job->n_tasks = v[0] * v[1] * sets;
    int64_t teams = DECODING_THREADS / job->lanes;
    job->keys = MIN(job->queries > 4 || is_stored_wide(job->node->inputs[KEY]) ? 2 : 4,
                    divide_up(job->n_keys, teams));
    job->splits = MIN(MIN(MAX(2 * (int64_t)multiprocessors / job->n_tasks, 1), MOST_SPLITS),
                      divide_up(job->n_keys, teams * job->keys));
}

/* Of one of the block's queries, in the queries or the result; `last` is along the last axis. */
static struct position query_position(struct attention *job, const struct index *query,
                                      const struct index *last)
{
    struct writer *writer = &job->emitter.writer;
    int64_t tokens = job->node->type.dims[2];
    query = index_at_most(writer, index_add(writer, job->first_query, query, 1), job->all_queries);
    return (struct position){
        job->entry,
        index_add(writer, index_divide(writer, query, tokens), job->head, job->all_queries / tokens),
        index_remainder(writer, query, tokens), last};
}

/* A lane's elements of a row, with zeros past its end. The position's last index is filled in. */
static const char *lane_vector(struct attention *job, int operand, struct position position)
{
    struct emitter *emitter = &job->emitter;
    struct writer *writer = &emitter->writer;
    const struct node *node = job->node->inputs[operand];
    struct guard guard = {0};
    position.at[3] = index_add(writer, index_element(writer),
                               index_remainder(writer, job->thread, job->lanes), DECODING_VECTOR);
    narrow_guard(emitter, &guard, position.at[3], 0, node->type.dims[3]);
    return guarded_value(emitter, guard, node, &position, DTYPE_F32, (struct value){"0"}).text;
}

/* The blocks that the longest length leaves without keys end here. */
static void write_lengths(struct attention *job)
{
    struct writer *writer = &job->emitter.writer;
    int lengths = attention_lengths_index(job->node);
    const struct index *query = open_unrolled_loop(writer, job->queries);
    struct position position = query_position(job, query, index_constant(writer, 0));
    const char *all = FORMAT(writer, "%lld", (long long)job->n_keys);
    STATE(writer, "own.lengths[%s] = lesser(%s, %s);", index_value(writer, query).text,
          lengths ? node_value(&job->emitter, job->node->inputs[lengths], &position).text : all, all);
    close_block(writer);
    STATE(writer, "int longest = start_attending(shape, &own), span = span_of_keys(shape, longest);");
    STATE(writer, "int n_blocks = greater(longest - 1, 0) / span + 1, split = %s;",
          index_value(writer, job->split).text);
    STATE(writer, "if (split >= n_blocks) return;");
}

static void write_queries(struct attention *job)
{
    struct writer *writer = &job->emitter.writer;
    const struct index *query = open_unrolled_loop(writer, job->queries);
    const char *value = lane_vector(job, QUERY, query_position(job, query, NULL));
    statement(writer, here(writer, true), "own.queries[%s][l] = %s;", index_value(writer, query).text, value);
    close_block(writer);
}

/* What the operand is read from, if that has its shape and adjacent elements. Otherwise NULL. */
static const struct node *stored_rows(const struct attention *job, int operand)
{
    const struct fusion *fusion = job->emitter.context->fusion;
    const struct node *node = job->node->inputs[operand];
    while (!fusion->stored[node->id] && node->op == OP_COPY)
        node = node->inputs[0];
    bool is_plain = fusion->stored[node->id] && dtype_bits(node->type.dtype) >= 8 &&
                    fusion->homes[node->id].strides[3] == 1;
    return is_plain && type_same_shape(&node->type, &job->node->inputs[operand]->type) ? node : NULL;
}

/* Brings a round's keys and values into L2. The loop has too few registers to load them ahead, or even
 * together.
 */
static void write_prefetch(struct attention *job, const char *first)
{
    struct writer *writer = &job->emitter.writer;
    long long teams = DECODING_THREADS / job->lanes;
    for (int operand = KEY; operand <= VALUE && !job->emitter.context->is_stage; operand++) {
        const struct node *node = stored_rows(job, operand);
        if (!node)
            continue;
        const int64_t *strides = job->emitter.context->fusion->homes[node->id].strides;
        const struct index *lane = index_at_most(writer, index_remainder(writer, job->thread, job->lanes),
                                                 divide_up(node->type.dims[3], DECODING_VECTOR));
        const struct index *start =
            index_add(writer, index_affine(writer, lane, DECODING_VECTOR, 0), job->head, strides[1]);
        const char *offset = index_value(writer, index_add(writer, start, job->entry, strides[0])).text;
        const char *pointer = operand_name(
            &job->emitter, (struct kernel_operand){OPERAND_TENSOR, node, false, type_bytes(&node->type)});
        STATE(writer, "EACH(%d) prefetch_if(%s + l * %lld < end, %s + %s + (i64)(%s) * %lld + l * %lld);",
              (int)job->keys, first, teams, pointer, offset, first, (long long)strides[2],
              teams * strides[2]);
    }
}

/* A team whose key is past the length reads the last one in its place. */
static void write_keys(struct attention *job)
{
    struct writer *writer = &job->emitter.writer;
    int bias = attention_bias_index(job->node);
    long long teams = DECODING_THREADS / job->lanes;
    STATE(writer, "int team = THREAD / %lld, end = lesser(longest, split * span + span);",
          (long long)job->lanes);
    write_prefetch(job, "split * span + team");
    open_block(writer, FORMAT(writer, "UNROLL_1 for (int done = split * span; done < end; done += %lld)",
                              teams * job->keys));
    STATE(writer, "int first = done + team;");
    write_prefetch(job, FORMAT(writer, "first + %lld", teams * job->keys));
    STATE(writer, "struct cached_keys cached;");
    const char *slot = index_value(writer, open_unrolled_loop(writer, job->keys)).text;
    const struct index *key = index_variable(
        writer,
        define(writer, "int", here(writer, false), "lesser(first + %s * %lld, longest - 1)", slot, teams),
        job->n_keys);
    for (int operand = KEY; operand <= VALUE; operand++)
        statement(writer, here(writer, true), "cached.%s[%s][l] = %s;", operand == KEY ? "keys" : "values",
                  slot, lane_vector(job, operand, (struct position){job->entry, job->head, key}));
    const struct index *query = open_unrolled_loop(writer, job->queries);
    struct position score = query_position(job, query, key);
    STATE(writer, "cached.biases[%s][%s] = %s;", slot, index_value(writer, query).text,
          bias ? node_value(&job->emitter, job->node->inputs[bias], &score).text : "0");
    close_block(writer);
    close_block(writer);
    STATE(writer, "attend_keys(shape, &own, &cached, first);");
    close_block(writer);
}

/* Of the blocks that share a query, the last to finish goes on. Returns where their parts are. */
static const char *write_joining(struct attention *job)
{
    struct emitter *emitter = &job->emitter;
    struct writer *writer = &emitter->writer;
    long long block_floats = job->queries * (DECODING_VECTOR * job->lanes + 2);
    define_shared(writer, "float", "parts", DECODING_WARPS * (int)block_floats, sizeof(float));
    STATE(writer, "leave_warp_parts(shape, &own, parts);");
    STATE(writer, "barrier();");
    if (job->splits == 1)
        return "parts";
    uint64_t bytes = (uint64_t)(job->n_tasks * job->splits * block_floats) * sizeof(float);
    const char *task = index_value(writer, job->task).text;
    STATE(writer, "float *all_parts = %s + %s * %lld;",
          operand_name(emitter, (struct kernel_operand){OPERAND_PARTIALS, job->node, true, bytes}), task,
          job->splits * block_floats);
    define_shared(writer, "int", "is_last", 1, sizeof(int));
    open_block(writer, "if (n_blocks > 1)");
    STATE(writer, "leave_block_parts(shape, parts, all_parts + split * %lld);", block_floats);
    report_watches(emitter);
    STATE(writer, "if (!finishes_last(%s + %s, n_blocks, is_last)) return;",
          operand_name(emitter,
                       (struct kernel_operand){OPERAND_COUNTERS, NULL, true, 4 * (uint64_t)job->n_tasks}),
          task);
    close_block(writer);
    return "all_parts";
}

static void write_results(struct attention *job, const char *block_parts)
{
    struct writer *writer = &job->emitter.writer;
    int64_t width = job->node->type.dims[3], count = job->queries * width;
    const struct index *item = index_add(
        writer, job->thread, open_counted_loop(writer, divide_up(count, DECODING_THREADS)), DECODING_THREADS);
    item = open_range(writer, index_value(writer, item).text, count);
    const struct index *query = index_divide(writer, item, width),
                       *element = index_remainder(writer, item, width);
    open_range(writer, index_value(writer, index_add(writer, job->first_query, query, 1)).text,
               job->all_queries);
    const char *query_text = index_value(writer, query).text,
               *element_text = index_value(writer, element).text;
    struct value value =
        define(writer, "float", here(writer, false), "attended_value(shape, parts, %s, n_blocks, %s, %s)",
               block_parts, query_text, element_text);
    struct position position = query_position(job, query, element);
    store(&job->emitter, job->node, &position, value, (struct value){0});
    close_blocks_in(writer, writer->outermost);
}

static void place_block(struct attention *job)
{
    struct writer *writer = &job->emitter.writer;
    int64_t sets = divide_up(job->all_queries, job->queries), heads = job->node->inputs[KEY]->type.dims[1];
    const struct index *block = index_variable(writer, (struct value){"BLOCK"}, job->n_tasks * job->splits);
    job->thread = index_variable(writer, (struct value){"THREAD"}, DECODING_THREADS);
    job->split = index_divide(writer, block, job->n_tasks);
    job->task = index_remainder(writer, block, job->n_tasks);
    job->first_query = index_affine(writer, index_remainder(writer, job->task, sets), job->queries, 0);
    job->head = index_remainder(writer, index_divide(writer, job->task, sets), heads);
    job->entry = index_divide(writer, job->task, sets * heads);
}

void write_cache_attention(const struct group *group, const struct kernel_context *context,
                           struct operands *operands, struct kernel *kernel, struct text *body)
{
    struct attention job = {.node = group->members.items[0].node};
    struct writer *writer = &job.emitter.writer;
    choose_shape(&job, context->multiprocessors);
    emitter_open(&job.emitter, group, context, operands, DECODING_VECTOR);
    writer->has_pool = context->is_stage;
    place_block(&job);
    STATE(writer, "const struct cache_attention shape = {%d, %d, %d, %d, %s};", (int)job.queries,
          (int)job.lanes, (int)job.keys, (int)job.splits,
          float_literal(writer, DTYPE_F32, job.node->attributes.attention.scale).text);
    STATE(writer, "struct attending own;");
    write_queries(&job);
    write_lengths(&job);
    write_keys(&job);
    write_results(&job, write_joining(&job));
    report_watches(&job.emitter);
    text_format(body, "%s", text_string(&writer->outermost->text));
    kernel->blocks = (uint32_t)(job.n_tasks * job.splits);
    kernel->threads = DECODING_THREADS;
    kernel->resident = job.queries <= 4 ? 2 : 0; /* so that one block loads while the other computes */
    kernel->cooperates = true;
    kernel->pool_bytes = writer->pool_bytes;
    kernel->libraries[0] = elements_cuh;
    kernel->libraries[1] = cache_attention_cuh;
    kernel->schedule =
        arena_format(context->arena, "cache attention kernel: %d queries to a block, and up to %d splits",
                     (int)job.queries, (int)job.splits);
    emitter_release(&job.emitter);
}
