# Our own verbs program on the stock libmlx5, comparing every byte. The drivers run with their
# default profile here, so that registration takes its keys from mlx5_ib's cache.
# links: ib roce

check load load_drivers prof_sel=2
speaker libmlx5
for case in rc atomics stale_key memory_window indirect_key dc teardown; do
    check $case limited verify $case $gid
done
