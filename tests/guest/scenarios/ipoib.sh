# IPoIB and the kernel's connection manager on InfiniBand, which ask the model's subnet administrator
# for groups and paths. Then the GIDs that a port has beside its first.

# stock_rping: from the first function to the second. The client compares every ping.
# shellcheck disable=SC2086 # A list.
stock_rping() {
    timeout -s KILL 240 rping -s -a 192.0.2.2 -V $pings &
    local server=$! _
    # The client is refused until the server listens.
    for _ in $(seq 30); do
        if prints 'ping data: rdma-ping-19' limited rping -c -v -I 192.0.2.1 -a 192.0.2.2 -V $pings >/dev/null; then
            wait $server
            return
        fi
        grep -q REJECTED /tmp/output || break
        sleep 1
    done
    cut -c-200 /tmp/output
    kill $server
    return 1
}

check load load_drivers
check ipoib load_ipoib
modprobe rdma_ucm
check ping prints ' 0% packet loss' limited ping -c 1 -s 1400 -I ib0 192.0.2.2
check stock_rping stock_rping
check rping_server rping_server --device mlx5_1
check rping_client rping_client --device mlx5_0
check cm_connect prints ' 1 passed' as_user "timeout -s KILL 240 mlx5 selftest --device mlx5_0 --peer mlx5_1 cm_connect"

check alias_gid_rc between "ibv_rc_pingpong -c -n 20 -g 1 -d mlx5_0" "ibv_rc_pingpong -c -n 20 -g 3 -d mlx5_1 127.0.0.1"
check alias_gid_ours between "rc_pingpong -n 20 -g 2 -d mlx5_0" "ibv_rc_pingpong -c -n 20 -g 1 -d mlx5_1 127.0.0.1"
