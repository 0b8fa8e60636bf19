# The oldest card and the oldest rdma-core that the driver supports: ConnectX-5, and version 44.
# Without BlueFlame the driver falls back to the doorbell register that the context shares.
# links: roce
# card: cx5
# without: bf
# suite: bookworm
# packages: libgcc-s1

check load load_drivers
check selftest prints '^srq_message_based +skipped .*capability' limited mlx5 selftest --device mlx5_0 --peer mlx5_1 \
    rc_send rc_read masked_atomic srq_message_based ud_send dc_send indirect_key cq_event
check old_kernel prints 'refused [1-9][0-9]* umems' limited env LD_PRELOAD=/usr/bin/old_kernel.so embedder own_memory mlx5_0 mlx5_1
for case in adopt dma_buf events; do
    check $case limited embedder $case mlx5_0 mlx5_1
done
