# The tests of rdma-core's suite that drive the second function with libmlx5's own VFIO driver.
# On Ethernet they skip themselves.
# packages: python3-pyverbs python3-scapy rdma-core
# iommu: yes

check load load_drivers
pci_address 1 >/sys/bus/pci/drivers/mlx5_core/unbind
check bind bind_vfio 1
python3 -u /rdma_core/run.py "$LINK" vfio --dev mlx5_0 --pci-dev "$(pci_address 1)"
