# UCX's accelerated transports, which build their own queues through DEVX.
# links: ib roce
# traced: cqe on .*COMPRESSED
# unload: yes

# uct TRANSPORT TEST ARGUMENT...: between the two functions.
uct() {
    local transport=$1
    shift
    between "ucx_perftest -x $transport -d mlx5_0:1 -w 2 -n 40 -t $*" \
        "ucx_perftest -x $transport -d mlx5_1:1 -w 2 -n 40 -t $* 127.0.0.1"
}

# with VARIABLE=VALUE COMMAND...
with() (
    export "${1?}"
    shift
    "$@"
)

# Short queues start sooner, and wrap within a test.
export UCX_IB_RX_QUEUE_LEN=256 UCX_IB_RX_BUFS_GROW=256 UCX_IB_TX_BUFS_GROW=256

check load load_drivers
speaker ucx
check rc_put_short uct rc_mlx5 put_lat
check rc_put_zcopy uct rc_mlx5 put_bw -D zcopy -s 16384
check rc_get uct rc_mlx5 get_bw -D zcopy -s 16384
check rc_atomic uct rc_mlx5 fadd
# Direct data placement, which UCX uses above, allows only a list.
for topology in list cyclic cyclic_emulated; do
    check rc_am_$topology with UCX_RC_MLX5_DDP_ENABLE=n with UCX_RC_MLX5_SRQ_TOPO=$topology \
        uct rc_mlx5 am_bw -D bcopy -s 2000 -n 700
done
check rc_am_compressed with UCX_RC_MLX5_RX_CQE_ZIP_ENABLE=y with UCX_RC_MLX5_TX_CQE_ZIP_ENABLE=y \
    uct rc_mlx5 am_bw -D bcopy -s 200 -n 700
check dc_put uct dc_mlx5 put_bw -D zcopy -s 16384
check dc_am uct dc_mlx5 am_lat
check ud_am uct ud_mlx5 am_lat
