# Our driver through DEVX, on the stock kernel driver and libmlx5.
# links: ib roce
# unload: yes

check load load_drivers
speaker devx
check devices prints "$(pci_address 1)" limited mlx5 devices
if [ "$LINK" = ib ]; then
    check selftest selftest mlx5_0 mlx5_1 1
    check cm_needs_ipoib grep -Eq '^cm_connect +skipped .*IPoIB' /tmp/output
else
    modprobe rdma_ucm
    check selftest selftest mlx5_0 mlx5_1
fi

speaker nobody
check probe probe mlx5_0 mlx5_1
common="-n 20 -s 20000 ${gid:+-g $gid}"
check our_client between "ibv_rc_pingpong -c $common -d mlx5_0" "rc_pingpong $common -d mlx5_1 127.0.0.1"
check our_server between "rc_pingpong $common -d mlx5_0" "ibv_rc_pingpong -c $common -d mlx5_1 127.0.0.1"
for transport in uc:uc xrc:xsrq; do
    ours="uc_xrc_pingpong ${transport%:*}" stock="ibv_${transport#*:}_pingpong -n 5 -s 3000 ${gid:+-g $gid}"
    check "our_${transport%:*}_client" between "$stock -d mlx5_0" "$ours client mlx5_1 5 3000 $gid"
    check "our_${transport%:*}_server" between "$ours server mlx5_0 5 3000 $gid" "$stock -d mlx5_1 127.0.0.1"
done
if [ "$LINK" = roce ]; then
    check foreign_address refuses 'not an address of mlx5_1' limited our_rping -s -a 192.0.2.1 --device mlx5_1
    check nobody_listens refuses 'nothing listens' limited our_rping -c -a 192.0.2.1 --device mlx5_1
    check rping_client rping_client --device mlx5_1
    check rping_server rping_server --device mlx5_1
fi

check transfer_engine between "transfer_engine source --devices mlx5_0 mlx5_1 --fail-after 7" \
    "transfer_engine sink --devices mlx5_1 mlx5_0 --sequences 16"
check transfer_engine_failed_over grep -q 'go over the other rail' /tmp/server
check multi_lane prints 'all intact' limited multi_lane mlx5_0

for case in adopt mapped_file vectors own_memory read_only huge_pages dma_buf stale_keys events shared_events fork killed; do
    check $case limited embedder $case mlx5_0 mlx5_1
done

check counters embedder counters mlx5_0 mlx5_1
check low_memlock refuses 'ulimit -l unlimited' as_user "ulimit -l 16; mlx5 selftest --device mlx5_0 rc_send"
chmod 600 /dev/infiniband/uverbs0
check no_permission refuses 'no permission to open /dev/infiniband/uverbs0' as_user "mlx5 selftest --device mlx5_0"
mv /dev/infiniband /dev/hidden
check no_device_file refuses 'modprobe ib_uverbs' mlx5 selftest --device mlx5_0
mv /dev/hidden /dev/infiniband
check removal limited embedder removal mlx5_1 mlx5_0
rm /usr/lib/*/librdmacm.so.1
check no_rdmacm refuses 'cannot use librdmacm.so.1.*librdmacm1' limited our_rping -s
rm /usr/lib/*/libmlx5.so.1
check no_library refuses 'cannot use libmlx5.so.1.*ibverbs-providers' mlx5 selftest --device mlx5_0
