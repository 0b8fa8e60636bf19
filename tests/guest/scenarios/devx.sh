# Our driver through DEVX, on the stock kernel driver and libmlx5.
# links: ib roce

check load load_drivers
speaker devx
check devices prints 'mlx5_1' limited mlx5 devices
check selftest selftest mlx5_0

speaker nobody
common="-n 20 -s 20000 ${gid:+-g $gid}"
check our_client between "ibv_rc_pingpong -c $common -d mlx5_0" "rc_pingpong $common -d mlx5_1 127.0.0.1"
check our_server between "rc_pingpong $common -d mlx5_0" "ibv_rc_pingpong -c $common -d mlx5_1 127.0.0.1"
