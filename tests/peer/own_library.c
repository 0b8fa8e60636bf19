/*
 * Takes the place of null_uverbs.c when the benchmark runs over this project's verbs library.
 *
 * The library makes its queues on the model. The model's thread then never runs, so that the rig
 * is the only adapter, as it is for libmlx5. Commands need no thread.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "null_uverbs.h"

struct null_uverbs null_uverbs;

int null_uverbs_install(void)
{
	return 0;
}

/* A thread of Rust's calls this before anything else. */
int pthread_setname_np(pthread_t thread, const char *name)
{
	while (!strcmp(name, "mlx5-sim"))
		pause();
	return 0;
}
