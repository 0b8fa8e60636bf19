# perftest, between the two functions.
# links: ib roce

check load load_drivers

common="-F ${gid:+-x $gid}"
check write_bw pair ib_write_bw $common -n 200 -s 16384
check read_bw pair ib_read_bw $common -n 200 -s 16384
check send_bw pair ib_send_bw $common -n 200 -s 16384
check write_lat pair ib_write_lat $common -n 20
check fetch_add_lat pair ib_atomic_lat $common -n 20
check compare_swap_lat pair ib_atomic_lat $common -n 20 -A CMP_AND_SWAP
