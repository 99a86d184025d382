/* Asking about a plan's entry points. NULL reads as an entry without a name or programs. */
#include "runtime/api/api.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/sizes.h"

#include <stdlib.h>

bool api_list_entries(mpc_plan *plan, struct failure *failure)
{
    plan->entries = calloc(plan_count_entries(plan->plan), sizeof *plan->entries);
    if (!plan->entries)
        return failure_out_of_memory(failure);
    for (uint32_t first = 0; first < plan->plan->n_programs;) {
        struct plan view = plan_entry_at(plan->plan, first);
        plan->entries[plan->n_entries++] = (mpc_entry){view, plan_entry_name(plan->plan, view.programs)};
        first += view.n_programs;
    }
    return true;
}

size_t mpc_plan_entry_count(const mpc_plan *plan)
{
    return plan ? plan->n_entries : 0;
}

const mpc_entry *mpc_plan_entry(const mpc_plan *plan, size_t index)
{
    return index < mpc_plan_entry_count(plan) ? &plan->entries[index] : NULL;
}

const char *mpc_entry_name(const mpc_entry *entry)
{
    return entry ? entry->name : "";
}

size_t mpc_entry_program_count(const mpc_entry *entry)
{
    return entry ? entry->view.n_programs : 0;
}

size_t mpc_entry_input_count(const mpc_entry *entry)
{
    return entry ? plan_count_inputs(entry->view.programs) : 0;
}

size_t mpc_entry_output_count(const mpc_entry *entry)
{
    return entry ? entry->view.programs->n_outputs : 0;
}

/* An mpc_tensor is a plan_tensor under a name that hides its layout. */
const mpc_tensor *mpc_entry_input(const mpc_entry *entry, size_t program, size_t index)
{
    bool exists = program < mpc_entry_program_count(entry) && index < mpc_entry_input_count(entry);
    return exists ? (const mpc_tensor *)&entry->view.programs[program].inputs[index] : NULL;
}

const mpc_tensor *mpc_entry_output(const mpc_entry *entry, size_t program, size_t index)
{
    bool exists = program < mpc_entry_program_count(entry) && index < mpc_entry_output_count(entry);
    return exists ? (const mpc_tensor *)&entry->view.programs[program].outputs[index] : NULL;
}

size_t mpc_entry_rows(const mpc_entry *entry, size_t program)
{
    return program < mpc_entry_program_count(entry) ? (size_t)entry->view.programs[program].rows : 0;
}

int mpc_entry_has_checks(const mpc_entry *entry)
{
    for (size_t i = 0; i < mpc_entry_program_count(entry); i++)
        if (entry->view.programs[i].n_checks)
            return 1;
    return 0;
}

size_t mpc_plan_program_count(const mpc_plan *plan)
{
    return mpc_entry_program_count(mpc_plan_entry(plan, 0));
}

size_t mpc_plan_input_count(const mpc_plan *plan)
{
    return mpc_entry_input_count(mpc_plan_entry(plan, 0));
}

size_t mpc_plan_output_count(const mpc_plan *plan)
{
    return mpc_entry_output_count(mpc_plan_entry(plan, 0));
}

const mpc_tensor *mpc_plan_input(const mpc_plan *plan, size_t program, size_t index)
{
    return mpc_entry_input(mpc_plan_entry(plan, 0), program, index);
}

const mpc_tensor *mpc_plan_output(const mpc_plan *plan, size_t program, size_t index)
{
    return mpc_entry_output(mpc_plan_entry(plan, 0), program, index);
}

size_t mpc_plan_rows(const mpc_plan *plan, size_t program)
{
    return mpc_entry_rows(mpc_plan_entry(plan, 0), program);
}

int mpc_plan_has_checks(const mpc_plan *plan)
{
    return mpc_entry_has_checks(mpc_plan_entry(plan, 0));
}
