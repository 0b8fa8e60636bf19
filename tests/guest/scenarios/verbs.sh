# Programs on the stock libmlx5, between the two functions. With -c the ping-pongs check their data.
# links: ib roce
# unload: yes

check load load_drivers
speaker libmlx5
check devinfo prints 'PORT_ACTIVE' limited ibv_devinfo -v -d mlx5_1

common="-c -n 20 ${gid:+-g $gid}"
check rc_pingpong pair ibv_rc_pingpong $common -s 20000
check rc_pingpong_events pair ibv_rc_pingpong $common -e
check rc_pingpong_inline pair ibv_rc_pingpong $common -s 24 -N
check srq_pingpong pair ibv_srq_pingpong $common -q 4
check ud_pingpong pair ibv_ud_pingpong $common -s 1000

# Our own verbs program, which compares every byte.
for case in rc uc xrc atomics stale_key memory_window indirect_key dc dc_streams multicast resize_cq teardown \
    device_memory dma_copy; do
    check verify_$case limited verify $case $gid
done
port=/sys/class/infiniband/mlx5_1/ports/1
check port_counters grep -q '^[1-9]' $port/counters/port_rcv_packets
check queue_counters grep -q '^[1-9]' $port/hw_counters/rx_write_requests

common="-F ${gid:+-x $gid}"
check write_bw pair ib_write_bw $common -n 100 -s 16384
check read_bw pair ib_read_bw $common -n 100 -s 16384
check send_bw pair ib_send_bw $common -n 100 -s 16384
check write_lat pair ib_write_lat $common -n 20
check fetch_add_lat pair ib_atomic_lat $common -n 20
check compare_swap_lat pair ib_atomic_lat $common -n 20 -A CMP_AND_SWAP
