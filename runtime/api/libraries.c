/* Not among the files that the host target shares, which calls no library. */
#include "runtime/api/api.h"
#include "runtime/library/loader.h"

mpc_status mpc_set_library_path(const char *folders)
{
    struct failure failure;
    if (!folders)
        return api_null_argument(__func__);
    return loader_set_path(folders) || failure_out_of_memory(&failure) ? MPC_OK : api_report(&failure);
}
