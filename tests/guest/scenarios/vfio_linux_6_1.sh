# The scenario `vfio` on Debian 12's kernel. Before Linux 6.2, VFIO pins the shared zero page for a
# read-only mapping of memory that was never written, and the card then reads zeros for ever.
# kernel: bookworm
# iommu: yes
# unload: yes

check release prints '^6\.1\.' uname -r
saves=yes
# Debian builds this kernel without it.
udmabuf=no
. /scenarios/vfio.sh
