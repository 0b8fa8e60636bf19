# Our driver through VFIO on the second function, with the kernel's driver on the first.
# links: ib roce
# iommu: yes

device=vfio:$(pci_address 1)

check load load_drivers
check held refuses 'the driver mlx5_core holds it' mlx5 selftest --device "$device"
check bind bind_vfio 1
speaker vfio
check devices prints 'active' limited mlx5 devices --device "$device"
check selftest selftest "$device" mlx5_0
