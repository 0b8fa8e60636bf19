# Our driver through VFIO. The first function then goes to the kernel's driver, and the second
# never does, which the command comparison relies on.
# links: ib roce
# iommu: yes
# unload: yes

first=vfio:$(pci_address 0)
second=vfio:$(pci_address 1)

check unbound refuses 'it is not bound to vfio-pci' mlx5 selftest --device "$second"
check bind_first bind_vfio 0
check bind_second bind_vfio 1
check no_permission refuses 'no permission to open /dev/vfio/' as_user "mlx5 selftest --device $second"
chown user /dev/vfio/[0-9]*
check low_memlock refuses 'ulimit -l unlimited' as_user "ulimit -l 16; mlx5 selftest --device $second"
check opened_twice refuses 'already open' mlx5 selftest --device "$second" --peer "$second"

check devices prints 'active' limited mlx5 devices --device "$second"
# The probe sends commands that no driver should, so it is given the function that is not compared.
# With --save it also runs the self-test.
if [ -n "${saves:-}" ]; then
    check probe probe "$first" "$second" --save /tmp/card.json
    check report report_is_usable
else
    check selftest selftest "$second" "$first"
    # That has allocated device memory only on the peer, which is not compared.
    check device_memory prints ' 1 passed' limited mlx5 selftest --device "$first" --peer "$second" device_memory
    check probe probe "$first" "$second"
fi
for case in own_memory mapped_file read_only huge_pages events fork killed; do
    check $case limited embedder $case "$second" "$first"
done
check vectors limited embedder vectors "$first" "$second"
if [ "${udmabuf:-yes}" = yes ]; then
    check dma_buf refuses 'no dma-buf in system memory' embedder dma_buf "$second" "$first"
fi

unbind_vfio 0
check load load_modules
check held refuses 'the driver mlx5_core holds it' mlx5 selftest --device "$first"
if [ "$LINK" = ib ]; then
    check against_stock between "ibv_rc_pingpong -c -n 20 -d mlx5_0" "rc_pingpong -n 20 -d $second 127.0.0.1"
    exit
fi

# Our connection manager against Linux's. The model carries no ARP, so each is told the other's MAC.
modprobe rdma_ucm
limited mlx5 devices --device "$second" >/tmp/second
second_mac=$(awk '$1 == "MAC" { print $2 }' /tmp/second)
second_link_local=$(awk '$1 == "GID" { print $3 }' /tmp/second)
echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
ip link set eth0 mtu 4200 up
ip neighbour add "$second_link_local" lladdr "$second_mac" dev eth0
eventually grep -q ACTIVE /sys/class/infiniband/mlx5_0/ports/1/state
eventually grep -q eth0 /proc/net/if_inet6
check ours_asks_linux prints ' 1 passed' limited mlx5 selftest --device "$second" --peer mlx5_0 cm_connect
check linux_asks_ours prints ' 1 passed' limited mlx5 selftest --device mlx5_0 --peer "$second" cm_connect

ip address add 192.0.2.1/24 dev eth0
ip neighbour add 192.0.2.2 lladdr "$second_mac" dev eth0
eventually find_gid 0
set -- --device "$second" --ip 192.0.2.2 --neighbour "192.0.2.1=$(cat /sys/class/net/eth0/address)"
check rping_client rping_client "$@"
check rping_server rping_server "$@"
