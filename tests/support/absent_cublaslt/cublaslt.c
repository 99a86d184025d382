/* Takes cuBLASLt's place in the end-to-end tests on a machine without a GPU, where the real library can
 * only give its version and refuse a handle. Loading that one writes 100 MB, and takes longer than most of
 * those tests do. Any other call ends the program. */
#include <cublasLt.h>

size_t cublasLtGetVersion(void)
{
    return CUBLAS_VERSION;
}

/* cuDNN asks for one when it lists its engines. */
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle)
{
    *handle = NULL;
    return CUBLAS_STATUS_NOT_INITIALIZED;
}
