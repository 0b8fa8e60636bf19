# rdma-core's own programs, between the two functions. With -c they check the data they receive.
# links: ib roce

check load load_drivers
speaker libmlx5
check devinfo prints 'PORT_ACTIVE' limited ibv_devinfo -v -d mlx5_1

common="-c -n 20 ${gid:+-g $gid}"
check rc_pingpong pair ibv_rc_pingpong $common -s 20000
check rc_pingpong_events pair ibv_rc_pingpong $common -e
check rc_pingpong_inline pair ibv_rc_pingpong $common -s 24 -N
check srq_pingpong pair ibv_srq_pingpong $common -q 4
check ud_pingpong pair ibv_ud_pingpong $common -s 1000
