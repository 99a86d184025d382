#include "compiler/execute/host/c_compiler.h"

#include "compiler/cache.h"
#include "compiler/execute/host/sanitizer.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { MAX_LOG_BYTES = 8192, SHELL_CANNOT_RUN = 126 };

/* Integers wrap and floats round at every operation. What C++ refuses is an error here too. */
static const char common_flags[] = "-std=gnu11 -pipe -shared -fPIC -fwrapv -fno-strict-aliasing "
                                   "-ffp-contract=off -fno-math-errno -fsigned-char "
                                   "-Werror=implicit-function-declaration -Werror=incompatible-pointer-types "
                                   "-Werror=int-conversion";

static const char *compiler_name(void)
{
    const char *chosen = getenv("CC");
    if (chosen && *chosen)
        return chosen;
        /* A sanitized library must share mpc's sanitizer runtime. */
#if !HOST_SANITIZED
    return "cc";
#elif defined(__clang__)
    return "clang";
#else
    return "gcc";
#endif
}

static const char *processor_flags(void)
{
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C))
        return " -mf16c";
#endif
    return "";
}

/* A shell script of (compiler, source, library). As in make, $CC may have several words. The C library is
 * found at load time, since the linker is slow to read it. */
static const char *compile_script(const char *compiler, bool optimize, struct arena *arena)
{
    bool one_word = strchr(compiler, '/') && !access(compiler, X_OK);
    return arena_format(arena, "exec %s %s %s%s%s \"$2\" -o \"$3\" -nostdlib -lm -lgcc",
                        one_word ? "\"$1\"" : "$1", optimize ? "-Og" : "-O0", common_flags, processor_flags(),
                        HOST_SANITIZED ? " -g1 -fsanitize=address -DHOST_ONE_CORE" : "");
}

static bool run_program(const char *const *arguments, const char *log, int *status, struct diag *diag)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log, O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    pid_t child;
    int error = posix_spawn(&child, arguments[0], &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    while (!error && waitpid(child, status, 0) < 0)
        error = errno == EINTR ? 0 : errno;
    return !error || diag_error(diag, "cannot start the C compiler: %s", strerror(error));
}

static bool report_failure(const char *compiler, int status, const char *log, struct arena *arena,
                           struct diag *diag)
{
    if (WIFEXITED(status) && WEXITSTATUS(status) >= SHELL_CANNOT_RUN)
        return diag_error(diag, "the host target needs a C compiler, and '%s' cannot be run; set CC",
                          compiler);
    struct bytes output;
    return file_map(log, arena, &output, diag) &&
           diag_error(diag, "'%s' failed on the kernels:\n%.*s", compiler,
                      (int)MIN(output.size, MAX_LOG_BYTES), (const char *)output.data);
}

static bool run_compiler(const char *compiler, const char *script, struct bytes text, struct arena *arena,
                         struct bytes *library, struct diag *diag)
{
    const char *parent = getenv("TMPDIR");
    parent = parent && *parent ? parent : "/tmp";
    char *folder = arena_format(arena, "%s/mpc-XXXXXX", parent);
    if (!mkdtemp(folder))
        return diag_error(diag, "cannot create a temporary folder in %s: %s", parent, strerror(errno));
    const char *source = arena_format(arena, "%s/module.c", folder);
    const char *output = arena_format(arena, "%s/module.so", folder);
    const char *log = arena_format(arena, "%s/log", folder);
    const char *arguments[] = {"/bin/sh", "-c", script, "sh", compiler, source, output, NULL};
    int status = 0;
    bool compiled = file_write(source, &text, 1, false, diag) && run_program(arguments, log, &status, diag) &&
                    (!status || report_failure(compiler, status, log, arena, diag)) &&
                    file_map(output, arena, library, diag);
    unlink(source);
    unlink(output);
    unlink(log);
    rmdir(folder);
    return compiled;
}

bool host_compile_c(const char *text, bool optimize, struct arena *arena, struct bytes *library,
                    struct diag *diag)
{
    const char *compiler = compiler_name(), *script = compile_script(compiler, optimize, arena);
    /* Machines may share a home folder, and a library loads only on the system that it was linked for. */
    struct utsname system = {0};
    uname(&system);
    char libc[64] = "";
    confstr(_CS_GNU_LIBC_VERSION, libc, sizeof libc);
    const char *toolchain = arena_format(arena, "%s\n%s\n%s %s", compiler, script, system.machine, libc);
    struct bytes key[] = {{text, strlen(text)}, {toolchain, strlen(toolchain)}};
    if (cache_get("host", key, COUNT_OF(key), arena, library))
        return true;
    if (!run_compiler(compiler, script, key[0], arena, library, diag))
        return false;
    cache_put("host", key, COUNT_OF(key), *library);
    return true;
}
