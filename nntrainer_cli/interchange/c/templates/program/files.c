#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static char *volatile unfinished; /* the output, while it is being written */

static void discard_output(void) {
    if (unfinished) unlink(unfinished);
}

static void interrupted(int number) {
    discard_output();
    signal(number, SIG_DFL);
    raise(number);
}

void fail(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    discard_output();
    exit(status);
}

void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) fail(RUN_FAILED, "the system refuses %zu bytes of memory", bytes);
    return memory;
}

bool ends_with(const char *path, const char *suffix) {
    return strlen(path) >= strlen(suffix) && strcasecmp(path + strlen(path) - strlen(suffix), suffix) == 0;
}

FILE *open_input(const char *path, uint64_t *bytes) {
    struct stat facts;
    if (stat(path, &facts)) fail(BAD_INPUT, "%s: %s", path, strerror(errno));
    if (!S_ISREG(facts.st_mode)) fail(BAD_INPUT, "%s: is not a regular file", path);
    FILE *file = fopen(path, "rb");
    if (!file) fail(BAD_INPUT, "%s: %s", path, strerror(errno));
    *bytes = facts.st_size;
    return file;
}

FILE *begin_output(const char *path) {
    struct stat facts;
    if (!stat(path, &facts) && !S_ISREG(facts.st_mode)) fail(BAD_INPUT, "%s: is not a regular file", path);
    const size_t capacity = strlen(path) + 32;
    char *name = allocate(capacity);
    snprintf(name, capacity, "%s.%ld.tmp", path, (long)getpid());
    FILE *file = fopen(name, "wbx");
    if (!file) {
        const int cause = errno;
        free(name);
        fail(BAD_INPUT, "cannot write to %s: %s", path, strerror(cause));
    }
    unfinished = name;
    signal(SIGINT, interrupted), signal(SIGTERM, interrupted);
    return file;
}

void finish_output(FILE *file, const char *path) {
    if (fflush(file) || ferror(file) || fsync(fileno(file)) || fclose(file) || rename(unfinished, path))
        fail(RUN_FAILED, "cannot write %s: %s; it is left as it was", path, strerror(errno));
    char *name = unfinished;
    unfinished = NULL;
    free(name);
}
