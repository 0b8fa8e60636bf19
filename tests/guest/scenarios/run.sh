# Stock programs on our verbs library, through DEVX, against the stock library at the other end.
# links: roce

check load load_drivers
speaker nobody
modprobe rdma_ucm
ours="mlx5 run --device mlx5_0 --"

# cm_between "SERVER" "CLIENT": as `between`. A listener leaves no trace in /proc, so the client tries again.
# shellcheck disable=SC2086 # Command lines.
cm_between() {
    timeout -s KILL 240 $1 >/tmp/server 2>&1 &
    local server=$! status=1 _
    for _ in $(seq 30); do
        sleep 1
        limited $2 && status=0 && break
        kill -0 $server || break
    done
    [ $status = 0 ] || kill $server
    wait $server || status=1
    sed 's/^/server: /' /tmp/server
    return $status
}

check devinfo prints PORT_ACTIVE limited $ours ibv_devinfo -v
check card_and_model prints 'mlx5_2' limited mlx5 run --device mlx5_0 --device sim -- ibv_devices

common="-F -x $gid -n 50"
check write_bw between "$ours ib_write_bw $common -s 16384" "ib_write_bw $common -s 16384 -d mlx5_1 127.0.0.1"
check read_bw between "ib_read_bw $common -s 16384 -d mlx5_1" "$ours ib_read_bw $common -s 16384 127.0.0.1"
# At either end, this fails if a completion gives two events.
check send_lat between "$ours ib_send_lat $common -e" "ib_send_lat $common -e -d mlx5_1 127.0.0.1"
check atomic_lat between "ib_atomic_lat $common -d mlx5_1" "$ours ib_atomic_lat $common 127.0.0.1"

check rping_server cm_between "$ours rping -s -a 192.0.2.1 -V $pings" "rping -c -I 192.0.2.2 -a 192.0.2.1 -V $pings"
check rping_client cm_between "rping -s -a 192.0.2.2 -V $pings" "$ours rping -c -I 192.0.2.1 -a 192.0.2.2 -V $pings"
