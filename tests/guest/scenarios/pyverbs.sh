# rdma-core's own test suite, on the stock kernel driver and libmlx5.
# links: ib roce
# packages: python3-pyverbs python3-scapy rdma-core
# unload: yes
# One test fills a CQ of 512 MiB.
# memory: 2G
# test_query_raw_qp, which needs raw Ethernet, has a command fail.
# logs: QUERY_SQ

check load load_drivers
[ "$LINK" = roce ] || check ipoib load_ipoib
modprobe rdma_ucm
modprobe ib_umad
echo 16 >/proc/sys/vm/nr_hugepages
python3 -u /rdma_core/run.py "$LINK" verbs --dev mlx5_0
