/* For LD_PRELOAD. Answers as Linux did before 5.13, which knew no page sizes for a umem: it refuses
 * a call that insists on that attribute. It counts the refusals on standard error. */
#define _GNU_SOURCE
#include <errno.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static unsigned refused;

static int insists_on_page_sizes(const struct ib_uverbs_ioctl_hdr *call)
{
	if (call->object_id != MLX5_IB_OBJECT_DEVX_UMEM || call->method_id != MLX5_IB_METHOD_DEVX_UMEM_REG)
		return 0;
	for (int i = 0; i < call->num_attrs; i++)
		if (call->attrs[i].attr_id == MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP)
			return call->attrs[i].flags & UVERBS_ATTR_F_MANDATORY;
	return 0;
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	va_start(rest, request);
	void *argument = va_arg(rest, void *);
	va_end(rest);

	if (request == RDMA_VERBS_IOCTL && insists_on_page_sizes(argument)) {
		refused++;
		errno = EPROTONOSUPPORT;
		return -1;
	}
	return syscall(SYS_ioctl, fd, request, argument);
}

__attribute__((destructor)) static void report(void)
{
	fprintf(stderr, "the old kernel refused %u umems\n", refused);
}
