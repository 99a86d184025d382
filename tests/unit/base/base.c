#include "base/diag.h"
#include "base/map.h"
#include "base/parallel.h"
#include "base/random.h"

#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

static void text_grows(void **state)
{
    (void)state;
    struct text text = {0};
    assert_string_equal(text_string(&text), "");
    for (int i = 0; i < 1000; i++)
        text_format(&text, "%03d", i);
    text_append(&text, "end.", 3);
    assert_int_equal(text.length, 3003);
    assert_string_equal(text_string(&text) + 2994, "998999end");
    text_release(&text);
    assert_string_equal(text_string(&text), "");
}

static void arena_gives_aligned_zeros(void **state)
{
    (void)state;
    struct arena arena = {0};
    for (size_t size = 1; size < 1 << 22; size = size * 3 + 1) {
        unsigned char *bytes = arena_allocate(&arena, size, 1);
        assert_int_equal((uintptr_t)bytes % alignof(max_align_t), 0);
        assert_int_equal(bytes[0] | bytes[size / 2] | bytes[size - 1], 0);
        memset(bytes, 0xFF, size);
    }
    assert_string_equal(arena_copy(&arena, "abcdef", 3), "abc");
    assert_string_equal(arena_format(&arena, "%s%d", "x", 12), "x12");
    arena_release(&arena);
}

static char released[4];

static void record_release(void *letter)
{
    released[strlen(released)] = *(char *)letter;
}

static void arena_releases_newest_first(void **state)
{
    (void)state;
    struct arena arena = {0};
    arena_adopt(&arena, arena_format(&arena, "a"), record_release);
    arena_adopt(&arena, arena_format(&arena, "b"), record_release);
    arena_release(&arena);
    arena_release(&arena);
    assert_string_equal(released, "ba");
}

static void list_and_map_keep_everything(void **state)
{
    (void)state;
    LIST(int) list = {0};
    struct map map = {0};
    assert_null(map_get(&map, "", 0));
    for (int i = 0; i < 5000; i++)
        LIST_PUSH(list, 7 * i);
    for (int i = 0; i < 5000; i++)
        *map_slot(&map, &i, sizeof i) = &list.items[i];
    for (int i = 0; i < 5000; i++)
        assert_int_equal(*(int *)map_get(&map, &i, sizeof i), 7 * i);
    assert_null(map_get(&map, &(int){5000}, sizeof(int)));
    assert_null(map_get(&map, &(int){1}, 3));
    *map_slot(&map, "", 0) = &map;
    assert_ptr_equal(*map_slot(&map, "", 0), &map);
    assert_int_equal(map.count, 5001);
    map_release(&map);
    free(list.items);
}

static void assert_message(struct location location, const char *expected)
{
    struct diag diag = {0};
    assert_false(diag_error_at(&diag, location, "bad %d", 1));
    assert_false(diag_error(&diag, "a later error"));
    assert_string_equal(text_string(&diag.error), expected);
    diag_clear(&diag);
    assert_false(diag_failed(&diag));
}

static void errors_point_at_their_place(void **state)
{
    (void)state;
    struct source_file file = {"a.net", "one\r\n\té = x\r\n"}, binary = {"b.onnx", NULL};
    assert_message((struct location){&file, 1, 2}, "a.net:1:2: error: bad 1\n  one\n   ^");
    assert_message((struct location){&file, 2, 7}, "a.net:2:7: error: bad 1\n  \té = x\n  \t    ^");
    assert_message((struct location){&file, 1, 99}, "a.net:1:99: error: bad 1\n  one\n     ^");
    assert_message((struct location){&file, 9, 1}, "a.net:9:1: error: bad 1");
    assert_message((struct location){&binary, 0, 0}, "b.onnx: error: bad 1");
    assert_message((struct location){0}, "mpc: error: bad 1");
}

static void warnings_go_to_the_stream(void **state)
{
    (void)state;
    char written[64] = "";
    struct diag diag = {.stream = fmemopen(written, sizeof written, "w")};
    diag_warning(&diag, "one");
    diag_note(&diag, "two");
    fclose(diag.stream);
    assert_string_equal(written, "mpc: warning: one\nmpc: note: two\n");
    assert_false(diag_failed(&diag));
}

enum { OUTER = 103, INNER = 10 };
static atomic_int visits[OUTER][INNER], faults;

struct row {
    int64_t index;
    pthread_t thread;
};

static void visit_cells(void *context, int64_t begin, int64_t end)
{
    const struct row *row = context;
    faults += !pthread_equal(row->thread, pthread_self()) || end - begin > 3;
    for (int64_t i = begin; i < end; i++)
        visits[row->index][i]++;
}

static void visit_rows(void *context, int64_t begin, int64_t end)
{
    (void)context;
    for (int64_t i = begin; i < end; i++)
        parallel_for(INNER, 3, visit_cells, &(struct row){i, pthread_self()});
}

static void parallel_for_visits_once_and_nests(void **state)
{
    (void)state;
    parallel_for(0, 4, visit_rows, NULL);
    parallel_for(OUTER, 4, visit_rows, NULL);
    assert_int_equal(faults, 0);
    for (int i = 0; i < OUTER * INNER; i++)
        assert_int_equal(visits[i / INNER][i % INNER], 1);
}

static void add_indices(void *total, int64_t begin, int64_t end)
{
    for (int64_t i = begin; i < end; i++)
        atomic_fetch_add((atomic_long *)total, i);
}

static void *add_often(void *total)
{
    for (int i = 0; i < 1000; i++)
        parallel_for(10, 1, add_indices, total);
    return NULL;
}

static void threads_and_forked_children_share_work_too(void **state)
{
    (void)state;
    atomic_long totals[3] = {0};
    struct background others[] = {background_start(add_often, &totals[1]),
                                  background_start(add_often, &totals[2])};
    add_often(&totals[0]);
    background_wait(&others[0]);
    background_wait(&others[1]);
    for (int i = 0; i < 3; i++)
        assert_int_equal(totals[i], 45000);
    pid_t child = fork();
    if (!child) {
        add_often(&totals[0]);
        _exit(totals[0] != 90000);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void random_numbers_have_their_moments(void **state)
{
    (void)state;
    assert_int_equal(random_bits(0, 0), 0xE220A8397B1DCDAFu); /* SplitMix64's first output */
    enum { COUNT = 100000 };
    double uniform = 0, bell = 0, squares = 0;
    for (uint64_t i = 0; i < COUNT; i++) {
        uniform += random_uniform(1, i) / COUNT;
        bell += random_bell(2, i) / COUNT;
        squares += random_bell(2, i) * random_bell(2, i) / COUNT;
    }
    assert_true(fabs(uniform - 0.5) < 0.01 && fabs(bell) < 0.02 && fabs(squares - 1) < 0.02);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_grows),
        cmocka_unit_test(arena_gives_aligned_zeros),
        cmocka_unit_test(arena_releases_newest_first),
        cmocka_unit_test(list_and_map_keep_everything),
        cmocka_unit_test(errors_point_at_their_place),
        cmocka_unit_test(warnings_go_to_the_stream),
        cmocka_unit_test(parallel_for_visits_once_and_nests),
        cmocka_unit_test(threads_and_forked_children_share_work_too),
        cmocka_unit_test(random_numbers_have_their_moments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
