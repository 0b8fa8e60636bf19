# What scenarios are written in. LINK, from the kernel's command line, is `ib` or `roce`.

verdicts=/dev/ttyS1

# Busybox's shell prefers its own `ip`, which cannot add neighbours.
ip() {
    /usr/bin/ip "$@"
}

# check NAME COMMAND...: one test, which passes if the command does.
check() {
    local name=$1
    shift
    echo "=== $name at $(cut -d' ' -f1 /proc/uptime) s: $*"
    if "$@"; then echo "pass $name" >$verdicts; else echo "fail $name" >$verdicts; fi
}

# limited COMMAND...: runs a program, and kills it if it hangs.
limited() {
    timeout -s KILL 240 "$@"
}

# eventually COMMAND...: waits up to three minutes for the command to succeed.
eventually() {
    local _
    for _ in $(seq 1800); do
        "$@" && return
        sleep 0.1
    done
    echo "gave up waiting for: $*"
    return 1
}

# prints PATTERN COMMAND...: the command succeeds, and its output matches the extended expression.
prints() {
    local pattern=$1
    shift
    "$@" >/tmp/output 2>&1
    local status=$?
    cat /tmp/output
    [ $status = 0 ] && grep -Eq -- "$pattern" /tmp/output
}

# refuses PATTERN COMMAND...: the command fails without a panic, and its output matches.
refuses() {
    local pattern=$1
    shift
    "$@" >/tmp/output 2>&1
    local status=$?
    cat /tmp/output
    [ $status -ge 1 ] && [ $status -le 2 ] && grep -Eq -- "$pattern" /tmp/output
}

# as_user "COMMANDS": runs them without privileges.
as_user() {
    su user -c "$1"
}

# pci_address N: the address of the model's Nth function, from 0.
pci_address() {
    grep -l 0x15b3 /sys/bus/pci/devices/*/vendor | sed -n "$(($1 + 1))p" | cut -d/ -f6
}

# Arguments go to mlx5_core; by default they turn off mlx5_ib's cache of 6,000 keys a function.
# A failed probe does not fail modprobe.
load_modules() {
    modprobe mlx5_core "${@:-prof_sel=1}" && modprobe mlx5_ib && modprobe ib_uverbs &&
        ls -d /sys/class/infiniband/mlx5_0
}

# Loads the stock drivers, which name the functions mlx5_0 and mlx5_1, and waits for their ports.
# Sets `gid` to the index of the RoCE v2 GID for IPv4, or on InfiniBand to nothing.
load_drivers() {
    local n
    gid=
    load_modules "$@" && ls -d /sys/class/infiniband/mlx5_1 || return
    for n in 0 1; do
        [ "$LINK" = ib ] || configure_ethernet $n $((1 - n)) || return
    done
    for n in 0 1; do
        eventually grep -q ACTIVE /sys/class/infiniband/mlx5_$n/ports/1/state || return
        [ "$LINK" = ib ] || eventually find_gid $n || return
    done
}

# configure_ethernet N PEER: ethN becomes 192.0.2.(N + 1). The model carries no ARP, so the peer is
# a static neighbour.
configure_ethernet() {
    eventually test -e "/sys/class/net/eth$2/address" &&
        ip address add "192.0.2.$(($1 + 1))/24" dev "eth$1" &&
        ip link set "eth$1" mtu 4200 up &&
        ip neighbour add "192.0.2.$(($2 + 1))" lladdr "$(cat "/sys/class/net/eth$2/address")" dev "eth$1"
}

# load_ipoib: gives the Nth function's interface, ibN, the address 192.0.2.(N + 1), and waits until
# it has joined its broadcast group. Both are on one host, so each must answer ARP only for itself,
# and must accept a sender whose address is local.
load_ipoib() {
    local n
    modprobe ib_ipoib || return
    echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
    echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
    for n in 0 1; do
        echo 0 >/proc/sys/net/ipv6/conf/ib$n/accept_dad
        ip address add "192.0.2.$((n + 1))/24" dev ib$n && ip link set ib$n up || return
    done
    for n in 0 1; do
        eventually grep -q ib$n /proc/net/if_inet6 || return
    done
}

find_gid() {
    local port=/sys/class/infiniband/mlx5_$1/ports/1
    for gid in 0 1 2 3 4 5; do
        grep -q :ffff:c000: "$port/gids/$gid" && grep -q v2 "$port/gid_attrs/types/$gid" && return
    done
    return 1
}

# speaker NAME: tells the command comparison who sends from now on, or `nobody`. The name reaches
# the model's recording as the first function's node description.
speaker() {
    echo "$1" >/sys/class/infiniband/mlx5_0/node_desc
}

# selftest DEVICE PEER [SKIPPED]: passes for a user without privileges, by default with nothing skipped.
selftest() {
    prints " 0 failed, ${3:-0} skipped" as_user "timeout -s KILL 600 mlx5 selftest --device $1 --peer $2"
}

# probe DEVICE PEER [OPTION]...: nothing differs, and no more is skipped than the three experiments
# that ask for a bond, for InfiniBand with no kernel driver, and for RoCE with none.
probe() {
    local device=$1 peer=$2
    shift 2
    prints ' 0 differed, [23] skipped' as_user "timeout -s KILL 600 mlx5 probe --device $device --peer $peer $*"
}

# report_is_usable: the probe's report names no address, and serves as capabilities and as a model.
report_is_usable() {
    grep -q '"kernel": "'"$(uname -r)" /tmp/card.json &&
        ! grep -E '192\.0\.2\.|fe80:|[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]' /tmp/card.json &&
        prints ConnectX limited mlx5 caps --load /tmp/card.json dct &&
        prints ' 0 failed' limited mlx5 selftest --device sim:/tmp/card.json rc_write
}

unload_drivers() {
    limited rmmod mlx5_ib mlx5_core
}

# bind_vfio N: gives the Nth function to vfio-pci.
bind_vfio() {
    local address
    address=$(pci_address "$1")
    modprobe vfio_iommu_type1 && modprobe vfio_pci || return
    echo vfio-pci >"/sys/bus/pci/devices/$address/driver_override"
    echo "$address" >/sys/bus/pci/drivers_probe
    [ -e "/sys/bus/pci/drivers/vfio-pci/$address" ]
}

unbind_vfio() {
    echo >"/sys/bus/pci/devices/$(pci_address "$1")/driver_override"
    pci_address "$1" >/sys/bus/pci/drivers/vfio-pci/unbind
}

listening_or_gone() {
    grep -q ' 0A ' /proc/net/tcp /proc/net/tcp6 || ! kill -0 "$1" 2>/dev/null
}

# between "SERVER" "CLIENT": runs two command lines, the second once the first listens on TCP.
# Both must succeed, and neither may complain: the ping-pong programs print bad data and go on.
between() {
    # ucx_perftest starts MPI instead of listening unless its input is a terminal.
    # shellcheck disable=SC2086 # Command lines.
    limited $1 </dev/console >/tmp/server 2>&1 &
    local server=$! status=0
    # shellcheck disable=SC2086
    eventually listening_or_gone $server && limited $2 </dev/console >/tmp/client 2>&1 || status=1
    wait $server || status=1
    sed 's/^/server: /' /tmp/server
    sed 's/^/client: /' /tmp/client
    [ $status = 0 ] && ! grep -Eq 'invalid data|ERROR' /tmp/server /tmp/client
}

# pair PROGRAM ARGUMENT...: its server on mlx5_0 and its client on mlx5_1.
pair() {
    between "$* -d mlx5_0" "$* -d mlx5_1 127.0.0.1"
}

pings="-C 20 -S 9000"

# until_listening COMMAND...: tries again while the stock rping has not got as far as listening.
until_listening() {
    local _
    for _ in $(seq 60); do
        prints 'all intact' "$@" && return
        grep -q 'nothing listens' /tmp/output || return
        sleep 1
    done
    return 1
}

# rping_client OPTION...: our client, with the stock server on the first function.
# shellcheck disable=SC2086 # A list.
rping_client() {
    timeout -s KILL 240 rping -s -a 192.0.2.1 -V $pings >/tmp/server 2>&1 &
    local server=$! status=0
    until_listening limited our_rping -c -a 192.0.2.1 $pings "$@" || { status=1 && kill $server; }
    wait $server || status=1
    sed 's/^/server: /' /tmp/server
    [ $status = 0 ] && grep -q 'server DISCONNECT EVENT' /tmp/server
}

announced_or_gone() {
    grep -q listening /tmp/server || ! kill -0 "$1" 2>/dev/null
}

# rping_server OPTION...: our server. The stock client is on the first function, and compares every ping.
# shellcheck disable=SC2086 # A list.
rping_server() {
    : >/tmp/server
    timeout -s KILL 240 our_rping -s "$@" >/tmp/server 2>&1 &
    local server=$! status=0
    eventually announced_or_gone $server
    limited rping -c -I 192.0.2.1 -a 192.0.2.2 -V $pings || { status=1 && kill $server; }
    wait $server || status=1
    sed 's/^/server: /' /tmp/server
    [ $status = 0 ] && grep -q 'served 20 pings' /tmp/server
}

# The drivers logged no failed command, warning or error, and the kernel no trace or DMA fault.
# One warning is expected: the model lacks the PCI capability through which crash dumps are read.
# A scenario may name another in a line `# logs: PATTERN`.
kernel_log_is_clean() {
    ! dmesg -r | grep -Ev "mlx5_pci_vsc_init$(sed -n 's/^# logs: /|/p' /scenario.sh)" | grep -E 'Call Trace|BUG:|WARNING:|DMAR:.*fault|NETDEV WATCHDOG|^<[0-4]>.*(mlx5|infiniband)|mlx5.*(failed|syndrome)'
}
