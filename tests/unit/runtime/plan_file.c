#include "base/random.h"
#include "runtime/plan/format.h"
#include "runtime/plan/reader.h"
#include "tests/unit/runtime/plan_test.h"

static void assert_refused(struct plan_bytes file, mpc_status status, const char *part)
{
    struct failure failure = {0};
    assert_null(plan_decode(file, &failure));
    assert_has(failure.message, part);
    assert_int_equal(failure.status, status);
}

static struct plan *decode(struct plan_bytes file)
{
    char message[PLAN_MESSAGE_BYTES];
    struct plan *plan = plan_read(file, message);
    assert_string_equal(message, "");
    assert_non_null(plan);
    return plan;
}

/* Frees the plan. */
static void assert_encodes_as(struct plan *plan, struct plan_bytes expected)
{
    struct plan_bytes found = encode(plan);
    plan_free(plan);
    assert_int_equal(found.size, expected.size);
    assert_memory_equal(found.data, expected.data, found.size);
}

static struct file_header *header_of(struct plan_bytes file)
{
    return (struct file_header *)file.data;
}

static struct section_entry *table_of(struct plan_bytes file)
{
    return (struct section_entry *)(header_of(file) + 1);
}

static struct section_entry *entry_of(struct plan_bytes file, enum section_kind kind)
{
    struct section_entry *entry = table_of(file);
    while (entry->kind != kind)
        entry++;
    return entry;
}

static void *content_of(struct plan_bytes file, enum section_kind kind)
{
    return (char *)file.data + entry_of(file, kind)->offset;
}

/* Makes the checksums fit an edit, as a later writer would. */
static struct plan_bytes seal(struct plan_bytes file)
{
    struct section_entry *table = table_of(file);
    for (struct section_entry *entry = table; entry < table + header_of(file)->n_sections; entry++)
        entry->checksum =
            plan_checksum((struct plan_bytes){(const char *)file.data + entry->offset, entry->size});
    header_of(file)->checksum = plan_header_checksum(
        header_of(file), (struct plan_bytes){table, header_of(file)->n_sections * sizeof *table});
    return file;
}

static void assert_same_step(const struct plan_step *a, const struct plan_step *b)
{
    assert_int_equal(a->kind, b->kind);
    if (a->kind == STEP_KERNEL) {
        const struct kernel_launch *p = &a->kernel, *q = &b->kernel;
        assert_string_equal(p->name, q->name);
        assert_true(p->module == q->module && p->blocks == q->blocks && p->threads == q->threads &&
                    p->shared_bytes == q->shared_bytes && p->cluster == q->cluster &&
                    p->cooperates == q->cooperates && p->dependent_launch == q->dependent_launch);
    } else {
        assert_memory_equal(&a->matmul, &b->matmul, sizeof a->matmul);
        assert_memory_equal(a->choice.data.data, b->choice.data.data, b->choice.data.size);
    }
    assert_true(a->choice.library == b->choice.library && a->choice.version == b->choice.version &&
                a->choice.data.size == b->choice.data.size && a->stream == b->stream &&
                a->flops == b->flops && a->traffic_bytes == b->traffic_bytes &&
                a->n_operands == b->n_operands && a->n_waits == b->n_waits &&
                (a->n_waits == 0 || a->waits[0] == b->waits[0]));
    for (uint32_t i = 0; i <= a->n_operands; i++) {
        struct plan_operand p = i < a->n_operands ? a->operands[i] : a->workspace;
        struct plan_operand q = i < a->n_operands ? b->operands[i] : b->workspace;
        assert_true(p.space == q.space && p.written == q.written && p.offset == q.offset && p.size == q.size);
    }
    assert_string_equal(a->label, b->label);
    assert_string_equal(a->notes, b->notes);
}

static void round_trip_keeps_everything(void **state)
{
    (void)state;
    struct plan *source = sample_plan(&arena);
    source->eager = true;
    struct plan_bytes file = encode(source);
    struct plan *plan = decode(file);
    assert_true(plan->architecture == 90 && plan->eager && !plan->host && plan->n_programs == 2);
    assert_string_equal(plan->model, "sample.net");
    assert_string_equal(plan->precision, "fp32");
    assert_string_equal(plan->modules[0].source, "source");
    assert_memory_equal(plan->modules[0].cubin.data, "cubin", 5);
    assert_string_equal(plan->modules[0].ptx.data, "ptx");
    assert_memory_equal(plan->constants.data, source->constants.data, source->constants.size);
    assert_memory_equal(plan->state.data, source->state.data, source->state.size);
    assert_ptr_equal(plan->constants.data, content_of(file, SECTION_CONSTANTS));
    assert_int_equal(entry_of(file, SECTION_CONSTANTS)->offset % PLAN_ALIGNMENT, 0);
    const struct plan_program *program = &plan->programs[1];
    assert_true(program->arena_bytes == 899 && program->io_bytes == 544 && program->live_bytes == 96);
    assert_true(program->inputs[1].dims[0] == 8 && program->outputs[0].offset == 512);
    assert_string_equal(program->checks[0], source->programs[1].checks[0]);
    for (int i = 0; i < SAMPLE_STEPS; i++)
        assert_same_step(&program->steps[i], &source->programs[1].steps[i]);
    assert_encodes_as(plan, file);
}

static void unused_fields_do_not_reach_the_file(void **state)
{
    (void)state;
    struct plan *plan = sample_plan(&arena);
    plan->programs[0].inputs[0].dims[5] = 77;
    plan->programs[0].steps[0].conv.groups = 77;
    assert_encodes_as(decode(encode(plan)), encode(sample_plan(&arena)));
    assert_int_equal(header_of(encode(plan))->checksum, header_of(encode(sample_plan(&arena)))->checksum);
}

static void an_empty_program_is_a_plan(void **state)
{
    (void)state;
    struct plan_bytes file = encode(&(struct plan){.programs = &(struct plan_program){0}, .n_programs = 1});
    struct plan *plan = decode(file);
    assert_string_equal(plan->model, "");
    assert_encodes_as(plan, file);
}

static void every_flipped_bit_is_refused(void **state)
{
    (void)state;
    struct plan_bytes file = encode(sample_plan(&arena));
    unsigned char *bytes = (unsigned char *)file.data;
    struct failure failure;
    for (size_t bit = 0; bit < 8 * file.size; bit++) {
        bytes[bit / 8] ^= 1u << bit % 8;
        assert_null(plan_decode(file, &failure));
        bytes[bit / 8] ^= 1u << bit % 8;
    }
    *(char *)content_of(file, SECTION_CONSTANTS) ^= 1;
    assert_refused(file, MPC_ERROR_PLAN, "damaged: in its weights, found checksum");
}

static void every_other_length_is_refused(void **state)
{
    (void)state;
    struct plan_bytes file = encode(sample_plan(&arena));
    for (size_t size = 1; size < file.size; size++) {
        void *exact = memcpy(allocate(size, 1), file.data, size);
        assert_refused((struct plan_bytes){exact, size}, MPC_ERROR_PLAN, "cut short");
        free(exact);
    }
    assert_refused((struct plan_bytes){file.data, 1000}, MPC_ERROR_PLAN,
                   arena_format(&arena, "found 1000 bytes, expected %zu", file.size));
    void *longer = memcpy(arena_allocate(&arena, file.size + 1, 1), file.data, file.size);
    assert_refused((struct plan_bytes){longer, file.size + 1}, MPC_ERROR_PLAN, "bytes after its end");
}

static void other_files_are_named(void **state)
{
    (void)state;
#define CASE(content, part)                                                                                  \
    assert_refused((struct plan_bytes){content, sizeof(content) - 1}, MPC_ERROR_PLAN, part)
    CASE("", "found an empty file");
    CASE("\x08\x08\x12\x07pytorch", "ONNX");
    CASE("\x08\x01\0\0\0\0\0\0{\"a\":", "safetensors");
    CASE("\x93NUMPY\x01\0", "NumPy");
    CASE("PK\x03\x04\0\0", "PyTorch checkpoint");
    CASE("param batch = 1\r\n", "found text");
    CASE("version https://git-lfs", "Git LFS");
    CASE("\x01\xfe", "found the bytes 01 fe");
}

static void newer_features_are_refused_by_name(void **state)
{
    (void)state;
    struct plan_bytes file = encode(sample_plan(&arena));
    header_of(file)->version = 7;
    assert_refused(seal(file), MPC_ERROR_UNSUPPORTED, "found version 7, expected version 1");

    file = encode(sample_plan(&arena));
    ((struct step_record *)content_of(file, SECTION_STEPS))->kind = 99;
    assert_refused(seal(file), MPC_ERROR_UNSUPPORTED, "step kind 99");

    file = encode(sample_plan(&arena));
    ((struct step_record *)content_of(file, SECTION_STEPS))[3].description.count += 16;
    assert_refused(seal(file), MPC_ERROR_UNSUPPORTED, "description field");
}

/* The first release knows flags up to 7, and so refuses the plans that it would misread. */
static void only_a_plan_with_several_entries_is_flagged(void **state)
{
    (void)state;
    struct plan_bytes file = encode(sample_plan(&arena));
    assert_int_equal(((struct plan_record *)content_of(file, SECTION_PLAN))->flags, 0);
    file = encode(sample_plan_with_entries(&arena));
    assert_int_equal(((struct plan_record *)content_of(file, SECTION_PLAN))->flags, 8);
    assert_encodes_as(decode(file), file);
}

static void unknown_sections_are_skipped_only_if_optional(void **state)
{
    (void)state;
    struct plan_bytes file = encode(&(struct plan){.programs = &(struct plan_program){0}, .n_programs = 1});
    struct section_entry *entry = entry_of(file, SECTION_STATE);
    entry->flags = 2;
    assert_refused(seal(file), MPC_ERROR_UNSUPPORTED, "section flags 2");
    entry->flags = 0;
    entry->kind = 40;
    assert_refused(seal(file), MPC_ERROR_UNSUPPORTED, "section kind 40");
    entry->flags = SECTION_OPTIONAL;
    plan_free(decode(seal(file)));
}

static void records_may_be_longer_or_shorter(void **state)
{
    (void)state;
    struct plan_bytes file = encode(sample_plan(&arena));
    struct section_entry *entry = entry_of(file, SECTION_PLAN);
    uint64_t *words = content_of(file, SECTION_PLAN);
    words[entry->size / 8] = 12345;
    entry->record_bytes = entry->size += 8;
    assert_encodes_as(decode(seal(file)), encode(sample_plan(&arena)));

    struct plan *stateless = sample_plan(&arena);
    stateless->n_states = 0;
    file = encode(stateless);
    entry = entry_of(file, SECTION_PLAN);
    memset((uint64_t *)content_of(file, SECTION_PLAN) + 4, 0, entry->size - 32);
    entry->record_bytes = entry->size = 32;
    struct plan *plan = decode(seal(file));
    assert_string_equal(plan->model, "sample.net");
    assert_string_equal(plan->precision, "");
    plan_free(plan);
}

/* A faulty writer seals what it got wrong, so the reader must not lean on the checksums. */
static void sealed_nonsense_never_crashes(void **state)
{
    (void)state;
    static const uint64_t values[] = {0, 1, 2, 9, 255, 4096, INT32_MAX, 1ull << 32, INT64_MAX, UINT64_MAX};
    struct plan_bytes file = encode(sample_plan_with_entries(&arena));
    int n_refused = 0, n_tries = 5000;
    for (int i = 0; i < n_tries; i++) {
        enum section_kind kind = random_bits(1, i) % (SECTION_DATA + 1);
        uint64_t *word = content_of(file, kind);
        word += random_bits(2, i) % (entry_of(file, kind)->size / 8);
        uint64_t original = *word;
        *word = values[random_bits(3, i) % COUNT_OF(values)];
        struct failure failure = {0};
        struct plan *plan = plan_decode(seal(file), &failure);
        assert_true(plan ? failure.status == MPC_OK : failure.status != MPC_OK && failure.message[0]);
        n_refused += !plan;
        plan_free(plan);
        *word = original;
    }
    assert_in_range(n_refused, n_tries / 4, n_tries - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(round_trip_keeps_everything),
        SCRATCH_TEST(unused_fields_do_not_reach_the_file),
        SCRATCH_TEST(an_empty_program_is_a_plan),
        SCRATCH_TEST(every_flipped_bit_is_refused),
        SCRATCH_TEST(every_other_length_is_refused),
        SCRATCH_TEST(other_files_are_named),
        SCRATCH_TEST(newer_features_are_refused_by_name),
        SCRATCH_TEST(only_a_plan_with_several_entries_is_flagged),
        SCRATCH_TEST(unknown_sections_are_skipped_only_if_optional),
        SCRATCH_TEST(records_may_be_longer_or_shorter),
        SCRATCH_TEST(sealed_nonsense_never_crashes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
