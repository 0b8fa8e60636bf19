# Firmware without user contexts, on which verbs works and DEVX does not.
# without: log_max_uctx

check load load_drivers
check verify_rc limited verify rc
check refused refuses 'mlx5_0 does not offer DEVX' mlx5 selftest --device mlx5_0
