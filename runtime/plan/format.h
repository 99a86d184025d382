/* The bytes of a plan file, for its reader and its writer. docs/reference/plan-format.md says how they may
 * grow. Every field is a 64-bit word, so these structures have no padding and are the file's layout. */
#ifndef RUNTIME_PLAN_FORMAT_H
#define RUNTIME_PLAN_FORMAT_H

#include "runtime/failure.h"
#include "runtime/plan/plan.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "plan files are little-endian, like CUDA's hosts");

#define PLAN_MAGIC "\x89MPCPLAN"

enum { PLAN_VERSION = 1, PLAN_MAGIC_BYTES = 8, PLAN_DATA_ALIGNMENT = 16 };

struct file_header {
    char magic[PLAN_MAGIC_BYTES];
    uint64_t version, file_bytes, n_sections;
    uint64_t checksum; /* of the fields above and the section table, which follows */
};

enum section_kind {
    SECTION_PLAN,
    SECTION_MODULES,
    SECTION_PROGRAMS,
    SECTION_TENSORS,
    SECTION_STEPS,
    SECTION_OPERANDS,
    SECTION_WAITS,
    SECTION_CHECKS,
    SECTION_DATA,
    SECTION_CONSTANTS,
    SECTION_STATE,
    SECTION_NAMED_STATES,
    SECTION_PLACES,
    SECTION_PREPARE, /* one program_record; optional, and absent where the weights are fixed */
    SECTION_TARGETS, /* optional, and absent from a plan for one GPU */
    SECTION_COUNT
};

/* A reader that does not know the section's kind may skip it. */
enum { SECTION_OPTIONAL = 1 };

struct section_entry {
    uint64_t kind, flags, record_bytes, offset, size, checksum;
};

/* Consecutive records of another section. In SECTION_DATA they are bytes, and a string's include its NUL. */
struct span {
    uint64_t first, count;
};

/* The last marks a plan with several entries, or a training step with several outputs. */
enum { PLAN_FLAG_HOST = 1, PLAN_FLAG_EAGER = 2, PLAN_FLAG_TRAINING = 4, PLAN_FLAG_ENTRIES = 8 };

struct plan_record {
    uint64_t architecture, flags;
    struct span model, precision;
    uint64_t state_bytes;
    struct span notes;
};

enum { TARGET_FLAG_SHARES_STATE = 1 };

/* A whole plan file, whose constants are the outer one's. So is its state, with the flag. */
struct target_record {
    struct span file;
    uint64_t flags;
};

struct module_record {
    struct span source, cubin, ptx;
};

struct program_record {
    struct span inputs, outputs, steps, checks;
    uint64_t arena_bytes, io_bytes, live_bytes, rows;
    struct span entry;
    uint64_t follows;
    struct span ranges, formulas; /* arrays of bucket.h, in SECTION_DATA */
};

enum { TENSOR_FLAG_ROWS = 1, TENSOR_FLAG_SIZES = 2 };

struct tensor_record {
    struct span name;
    uint64_t dtype, rank;
    int64_t dims[PLAN_MAX_RANK];
    uint64_t offset, flags;
    double low, high;
    uint64_t words[PLAN_MAX_RANK];
};

struct state_record {
    struct span name;
    uint64_t kind, rank;
    int64_t dims[PLAN_MAX_RANK];
    struct span places; /* its own, then those of its copies */
};

struct place_record {
    uint64_t dtype, offset;
    int64_t strides[PLAN_MAX_RANK];
};

struct step_record {
    uint64_t kind;
    struct span description; /* a kernel_record, or a description of contraction.h */
    struct span operands, waits;
    uint64_t stream, workspace_offset, workspace_size;
    uint64_t library, library_version;
    struct span choice, label, notes;
    uint64_t flops, traffic_bytes;
    uint64_t purpose, cores;
};

enum { KERNEL_FLAG_COOPERATES = 1, KERNEL_FLAG_DEPENDENT_LAUNCH = 2, KERNEL_FLAG_GUARDS = 4 };

struct kernel_record {
    struct span name;
    uint64_t module, blocks, threads, shared_bytes, cluster, flags;
};

enum { OPERAND_FLAG_WRITTEN = 1, OPERAND_FLAG_EPILOGUE = 2 };

struct operand_record {
    uint64_t space, flags, offset, size;
};

uint64_t plan_checksum(struct plan_bytes bytes);
uint64_t plan_header_checksum(const struct file_header *header, struct plan_bytes table);

struct section {
    const unsigned char *data;
    uint64_t record_bytes, count;
};

/* Checks every byte of the file, and finds the sections that this release knows. Absent ones are empty. */
bool plan_find_sections(struct plan_bytes file, struct section sections[SECTION_COUNT],
                        struct failure *failure);

/* The two ways to refuse a file that starts like a plan. Both return false. */
bool plan_damaged(struct failure *failure, const char *problem);
bool plan_too_new(struct failure *failure, const char *feature, uint64_t value);

#endif
