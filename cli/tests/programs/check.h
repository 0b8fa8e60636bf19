/* What the programs share. Each takes the name of a case as its first argument. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition)) {                                                                   \
            fprintf(stderr, "%s:%d: not %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
            exit(3);                                                                          \
        }                                                                                     \
    } while (0)

#define FAILS(call, code) CHECK((call) == -1 && errno == (code))

#define CASE(name)                  \
    if (!strcmp(argv[1], #name)) {  \
        alarm(100);                 \
        name();                     \
        return 0;                   \
    }
