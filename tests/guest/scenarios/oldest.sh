# The oldest card and the oldest rdma-core that the driver supports: ConnectX-5, and version 44.
# Without BlueFlame the driver falls back to the doorbell register that the context shares.
# links: roce
# card: cx5
# without: bf
# suite: bookworm
# packages: libgcc-s1 rdmacm-utils

check load load_drivers
modprobe rdma_ucm
# With --save the probe also runs the self-test.
check probe prints ' 0 differed' limited mlx5 probe --device mlx5_0 --peer mlx5_1 --save /tmp/card.json
check report report_is_usable
check report_has_version grep -q '"rdma_core": "44\.' /tmp/card.json
grep -A 2 '"name": "srq_message_based"' /tmp/card.json >/tmp/lacking
check report_has_skip grep -q '"detail": .*capability' /tmp/lacking
grep -A 2 '"name": "cm_connect"' /tmp/card.json >/tmp/connected
check cm_connect grep -q '"result": "passed"' /tmp/connected
check old_kernel prints 'refused [1-9][0-9]* umems' limited env LD_PRELOAD=/usr/bin/old_kernel.so embedder own_memory mlx5_0 mlx5_1
for case in adopt dma_buf events; do
    check $case limited embedder $case mlx5_0 mlx5_1
done
