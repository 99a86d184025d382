/* The container of a plan file: header, section table and checksums. */
#include "runtime/plan/format.h"

#include <inttypes.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t plan_checksum(struct plan_bytes bytes)
{
    return XXH3_64bits(bytes.size ? bytes.data : "", bytes.size);
}

uint64_t plan_header_checksum(const struct file_header *header, struct plan_bytes table)
{
    struct file_header copy = *header;
    copy.checksum = plan_checksum(table);
    return plan_checksum((struct plan_bytes){&copy, sizeof copy});
}

bool plan_damaged(struct failure *failure, const char *problem)
{
    return failure_set(failure, MPC_ERROR_PLAN, "the plan is damaged: %s", problem);
}

bool plan_too_new(struct failure *failure, const char *feature, uint64_t value)
{
    return failure_set(failure, MPC_ERROR_UNSUPPORTED,
                       "the plan needs a newer runtime: found %s %" PRIu64 ", which mpc %s does not know",
                       feature, value, MPC_VERSION);
}

static bool has_at(struct plan_bytes file, size_t offset, const char *text)
{
    size_t length = strlen(text);
    return file.size >= offset + length && memcmp((const char *)file.data + offset, text, length) == 0;
}

static bool starts_as_text(struct plan_bytes file)
{
    const unsigned char *bytes = file.data;
    for (size_t i = 0; i < file.size && i < 256; i++)
        if (bytes[i] < ' ' && bytes[i] != '\t' && bytes[i] != '\n' && bytes[i] != '\r')
            return false;
    return true;
}

static const char *guess_content(struct plan_bytes file)
{
    if (file.size == 0)
        return "an empty file";
    if (has_at(file, 0, "\x93NUMPY"))
        return "a NumPy array";
    if (has_at(file, 0, "PK\x03\x04"))
        return "a zip archive, such as a PyTorch checkpoint";
    if (has_at(file, 0, "version https://git-lfs"))
        return "a Git LFS pointer; fetch the real file with `git lfs pull`";
    if (starts_as_text(file))
        return "text; if it is a model, compile it with `mpc MODEL -o PLAN`";
    if (has_at(file, 8, "{\""))
        return "safetensors weights";
    /* A model starts with the protobuf tag of ir_version. */
    if (has_at(file, 0, "\x08"))
        return "what looks like an ONNX model; compile it with `mpc MODEL -o PLAN`";
    return NULL;
}

static bool refuse_other_file(struct plan_bytes file, struct failure *failure)
{
    failure_set(failure, MPC_ERROR_PLAN, "not a plan: expected the signature \\x89MPCPLAN, found");
    const char *guess = guess_content(file);
    if (guess)
        return failure_append(failure, " %s", guess);
    failure_append(failure, " the bytes");
    for (size_t i = 0; i < file.size && i < PLAN_MAGIC_BYTES; i++)
        failure_append(failure, " %02x", ((const unsigned char *)file.data)[i]);
    return false;
}

static bool refuse_size(uint64_t found, const char *bound, uint64_t expected, struct failure *failure)
{
    return failure_set(failure, MPC_ERROR_PLAN, "the plan %s: found %" PRIu64 " bytes, expected %s%" PRIu64,
                       found < expected ? "is cut short" : "has bytes after its end", found, bound, expected);
}

static bool read_header(struct plan_bytes file, struct file_header *header, struct failure *failure)
{
    size_t compared = file.size < PLAN_MAGIC_BYTES ? file.size : PLAN_MAGIC_BYTES;
    if (file.size == 0 || memcmp(file.data, PLAN_MAGIC, compared) != 0)
        return refuse_other_file(file, failure);
    if (file.size < sizeof *header)
        return refuse_size(file.size, "at least ", sizeof *header, failure);
    memcpy(header, file.data, sizeof *header);
    if (header->version != PLAN_VERSION)
        return failure_set(failure, MPC_ERROR_UNSUPPORTED,
                           "the plan has another format: found version %" PRIu64
                           ", expected version %d; compile the model again, or use the mpc that wrote it",
                           header->version, PLAN_VERSION);
    if (file.size != header->file_bytes)
        return refuse_size(file.size, "", header->file_bytes, failure);
    if (header->n_sections > (file.size - sizeof *header) / sizeof(struct section_entry))
        return plan_damaged(failure, "its section table is larger than the file");
    return true;
}

static bool compare_checksums(const char *part, uint64_t found, uint64_t expected, struct failure *failure)
{
    return found == expected ||
           failure_set(failure, MPC_ERROR_PLAN,
                       "the plan is damaged: in its %s, found checksum %016" PRIx64 ", expected %016" PRIx64,
                       part, found, expected);
}

static const char *section_name(uint64_t kind)
{
    static const char *const names[SECTION_COUNT] = {
        "summary", "modules", "programs", "tensors",      "steps",  "operands", "waits",  "checks",
        "data",    "weights", "state",    "named states", "places", "prepare",  "targets"};
    return kind < SECTION_COUNT ? names[kind] : "extension";
}

/* Covers the bytes from `start`, where the section before ended, to the end of this one. */
static bool check_section(struct plan_bytes file, uint64_t start, const struct section_entry *entry,
                          struct failure *failure)
{
    const unsigned char *bytes = file.data;
    if (entry->offset < start || entry->offset > file.size || entry->size > file.size - entry->offset)
        return plan_damaged(failure, "a section is out of place");
    for (uint64_t i = start; i < entry->offset; i++)
        if (bytes[i] != 0)
            return plan_damaged(failure, "the padding between two sections is not zero");
    uint64_t found = plan_checksum((struct plan_bytes){bytes + entry->offset, entry->size});
    return compare_checksums(section_name(entry->kind), found, entry->checksum, failure);
}

static bool keep_section(struct plan_bytes file, const struct section_entry *entry,
                         struct section sections[SECTION_COUNT], struct failure *failure)
{
    if (entry->kind >= SECTION_COUNT)
        return (entry->flags & SECTION_OPTIONAL) || plan_too_new(failure, "section kind", entry->kind);
    if (entry->flags > SECTION_OPTIONAL)
        return plan_too_new(failure, "section flags", entry->flags);
    if (sections[entry->kind].data)
        return plan_damaged(failure, "a section appears twice");
    bool holds_bytes = entry->kind >= SECTION_DATA && entry->kind <= SECTION_STATE;
    bool size_fits = holds_bytes ? entry->record_bytes == 1
                                 : entry->record_bytes != 0 && entry->record_bytes % sizeof(uint64_t) == 0;
    if (!size_fits || entry->size % entry->record_bytes != 0)
        return plan_damaged(failure, "a section does not hold whole records");
    sections[entry->kind] = (struct section){(const unsigned char *)file.data + entry->offset,
                                             entry->record_bytes, entry->size / entry->record_bytes};
    return true;
}

bool plan_find_sections(struct plan_bytes file, struct section sections[SECTION_COUNT],
                        struct failure *failure)
{
    memset(sections, 0, SECTION_COUNT * sizeof *sections);
    struct file_header header = {0};
    if (!read_header(file, &header, failure))
        return false;
    const char *entries = (const char *)file.data + sizeof header;
    struct plan_bytes table = {entries, header.n_sections * sizeof(struct section_entry)};
    if (!compare_checksums("header", plan_header_checksum(&header, table), header.checksum, failure))
        return false;

    uint64_t covered = sizeof header + table.size;
    for (uint64_t i = 0; i < header.n_sections; i++) {
        struct section_entry entry;
        memcpy(&entry, entries + i * sizeof entry, sizeof entry);
        if (!check_section(file, covered, &entry, failure) || !keep_section(file, &entry, sections, failure))
            return false;
        covered = entry.offset + entry.size;
    }
    return covered == file.size || plan_damaged(failure, "its last bytes belong to no section");
}
