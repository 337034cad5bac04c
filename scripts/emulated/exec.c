/* Lets a program under qemu-user start aarch64 programs, which the kernel would refuse unless an
 * emulator were registered for the whole system. scripts/cross preloads it into the tests, and it
 * passes itself on unseen: last in LD_PRELOAD, from where it takes itself out again. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* scripts/cross defines these. */
#ifndef QEMU
#define QEMU "/usr/bin/qemu-aarch64"
#define ROOT "/usr/aarch64-linux-gnu"
#define SELF "exec.so"
#endif

enum { MOST_WORDS = 1024 };

struct launch {
    const char *path;
    char *arguments[MOST_WORDS], *environment[MOST_WORDS], preload[4096];
};

static __typeof__(execve) *real_execve;
static __typeof__(execvpe) *real_execvpe;
static __typeof__(posix_spawn) *real_posix_spawn, *real_posix_spawnp;

/* Not on first use: dlsym allocates, and may not be called after a fork. */
__attribute__((constructor)) static void find_real_functions(void) {
    real_execve = dlsym(RTLD_NEXT, "execve");
    real_execvpe = dlsym(RTLD_NEXT, "execvpe");
    real_posix_spawn = dlsym(RTLD_NEXT, "posix_spawn");
    real_posix_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
}

__attribute__((constructor)) static void leave_the_environment(void) {
    char *preload = getenv("LD_PRELOAD"), *self = preload ? strstr(preload, ":" SELF) : NULL;
    if (self)
        *self = 0;
    else
        unsetenv("LD_PRELOAD");
}

static bool needs_emulation(const char *path) {
    Elf64_Ehdr header;
    int file = strchr(path, '/') ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0)
        return false;
    bool whole = read(file, &header, sizeof header) == sizeof header;
    close(file);
    return whole && !memcmp(header.e_ident, ELFMAG, SELFMAG) && header.e_machine == EM_AARCH64;
}

/* Turns the launch of `path` into that of qemu, whose own loader must not see LD_PRELOAD. */
static void emulate(struct launch *launch, const char *path, char *const *arguments, char *const *environment) {
    char **argument = launch->arguments, **variable = launch->environment;
    launch->path = QEMU;
    *argument++ = QEMU;
    *argument++ = "-L";
    *argument++ = ROOT;
    *argument++ = "-0";
    *argument++ = *arguments++;
    *argument++ = "-E";
    *argument++ = strcpy(launch->preload, "LD_PRELOAD=" SELF);
    for (; *environment && variable < launch->environment + MOST_WORDS - 1; environment++) {
        if (!strncmp(*environment, "LD_PRELOAD=", strlen("LD_PRELOAD=")))
            snprintf(launch->preload, sizeof launch->preload, "%s:%s", *environment, SELF);
        else
            *variable++ = *environment;
    }
    *argument++ = (char *)path;
    while (*arguments && argument < launch->arguments + MOST_WORDS - 1)
        *argument++ = *arguments++;
    *argument = *variable = NULL;
}

static int exec_with(__typeof__(execve) *real, const char *path, char *const *arguments, char *const *environment) {
    struct launch launch = {0};
    if (!needs_emulation(path))
        return real(path, arguments, environment);
    emulate(&launch, path, arguments, environment);
    return real(launch.path, launch.arguments, launch.environment);
}

int execve(const char *path, char *const arguments[], char *const environment[]) {
    return exec_with(real_execve, path, arguments, environment);
}

int execvpe(const char *path, char *const arguments[], char *const environment[]) {
    return exec_with(real_execvpe, path, arguments, environment);
}

int execvp(const char *path, char *const arguments[]) {
    return exec_with(real_execvpe, path, arguments, environ);
}

static int spawn_with(__typeof__(posix_spawn) *real, pid_t *pid, const char *path,
                      const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *attributes,
                      char *const *arguments, char *const *environment) {
    struct launch launch = {0};
    if (!needs_emulation(path))
        return real(pid, path, actions, attributes, arguments, environment);
    emulate(&launch, path, arguments, environment);
    return real(pid, launch.path, actions, attributes, launch.arguments, launch.environment);
}

int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    return spawn_with(real_posix_spawn, pid, path, actions, attributes, arguments, environment);
}

int posix_spawnp(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    return spawn_with(real_posix_spawnp, pid, path, actions, attributes, arguments, environment);
}
