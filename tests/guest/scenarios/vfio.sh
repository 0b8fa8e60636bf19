# Our driver through VFIO. The first function then goes to the kernel's driver, and the second
# never does, which the command comparison relies on.
# links: ib roce
# iommu: yes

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
# On RoCE the kernel would have to find its neighbour, and the model carries no Ethernet frames.
if [ "$LINK" = ib ]; then
    check against_stock between "ibv_rc_pingpong -c -n 20 -d mlx5_0" "rc_pingpong -n 20 -d $second 127.0.0.1"
fi
