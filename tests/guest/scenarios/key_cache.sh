# The drivers with no module option, so that registration takes its keys from mlx5_ib's cache.
# unload: yes

check load load_drivers prof_sel=2
check verify_rc limited verify rc
