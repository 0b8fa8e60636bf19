/* Loads rdma-core by hand, as NCCL and sideway do. It is linked with none of it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "check.h"

static void by_hand(void) {
    const char *names[] = {"libibverbs.so", "libibverbs.so.1", "/no/such/folder/libibverbs.so.1"};
    for (int i = 0; i < 3; i++) {
        void *library = dlopen(names[i], RTLD_NOW);
        CHECK(library);
        struct ibv_device **(*list)(int *) = dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1");
        CHECK(list && list == dlsym(library, "ibv_get_device_list"));
        int count;
        CHECK(list(&count) && count == 2);
        CHECK(!dlvsym(library, "ibv_no_such_call", "IBVERBS_1.1") && !dlclose(library));
    }
    void *(*channel)(void) = dlsym(dlopen("librdmacm.so.1", RTLD_LAZY), "rdma_create_event_channel");
    CHECK(channel && channel());
}

/* Only this program's RUNPATH leads to the library, so the loader must see who calls. */
static void other_libraries(void) {
    CHECK(dlopen("libbeside.so", RTLD_NOW) && dlopen(NULL, RTLD_NOW));
    CHECK(!dlopen("libnone.so", RTLD_NOW) && strstr(dlerror(), "libnone.so"));
    CHECK(dlvsym(RTLD_NEXT, "getrandom", "GLIBC_2.25") && !dlvsym(RTLD_NEXT, "getrandom", "GLIBC_1"));
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    CASE(by_hand)
    CASE(other_libraries)
    return 2;
}
