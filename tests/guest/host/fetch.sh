# Unpacks Debian's packages into the cache. Nothing is installed: apt is given directories of its
# own and an empty package database, so it downloads each package's whole dependency closure.

# cached NAME COMMAND...: makes $cache/NAME by `COMMAND... DIRECTORY`, unless it is there.
# An entry appears whole or not at all, and checkouts that share a cache wait for each other.
cached() {
    local entry=$cache/$1
    shift
    [ -e "$entry" ] || (
        flock 9
        [ -e "$entry" ] && exit
        echo "preparing $entry"
        rm -rf "$entry.part"
        mkdir "$entry.part"
        "$@" "$entry.part"
        mv "$entry.part" "$entry"
    ) 9>"$cache/lock"
}

# A short name for whatever is on standard input.
digest() {
    sha256sum | cut -c-12
}

# apt_prepare DIRECTORY SUITE...: sets `apt` to the options of a private apt, and updates its lists.
apt_prepare() {
    local dir=$1 suite mirror=${GUEST_MIRROR:-}
    shift
    command -v apt-get >/dev/null || die "apt-get is needed to fetch the guest"
    # shellcheck disable=SC2016 # apt expands it.
    [ -n "$mirror" ] || mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    [ -n "$mirror" ] || die "apt knows no Debian mirror: run apt-get update, or set GUEST_MIRROR"
    mkdir -p "$dir"/{lists/partial,archives/partial,empty}
    : >"$dir/status"
    for suite; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$dir/sources.list"
    apt=(-o "Dir::State::lists=$dir/lists" -o "Dir::State::status=$dir/status" -o "Dir::Cache=$dir"
        -o "Dir::Etc::sourcelist=$dir/sources.list" -o "Dir::Etc::sourceparts=$dir/empty"
        -o "Dir::Etc::preferencesparts=$dir/empty" -o "APT::Default-Release=$1"
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3 -o Acquire::Languages=none)
    timeout 600 apt-get -qq "${apt[@]}" --error-on=any update
}

# unpack_archives DIRECTORY: unpacks what apt downloaded, and notes the versions.
unpack_archives() {
    local deb
    for deb in "$1"/apt/archives/*.deb; do
        dpkg-deb -x "$deb" "$1"
        dpkg-deb -W "$deb"
    done >"$1/versions"
    rm -rf "$1/apt"
}

# unpack_closure "SUITES" "PACKAGES" DIRECTORY
# shellcheck disable=SC2086 # Both are lists.
unpack_closure() {
    apt_prepare "$3/apt" $1
    timeout 1200 apt-get -qq "${apt[@]}" --download-only --no-install-recommends install $2
    unpack_archives "$3"
}

# unpack_kernel SUITE DIRECTORY: only the image and its modules, which newer kernels package apart.
unpack_kernel() {
    local packages
    apt_prepare "$2/apt" "$1"
    mapfile -t packages < <(apt-cache "${apt[@]}" depends --recurse --important linux-image-amd64 |
        grep -E '^linux-(image|binary|modules)-[0-9]')
    (cd "$2/apt/archives" && timeout 1200 apt-get -qq "${apt[@]}" download "${packages[@]}")
    unpack_archives "$2"
}

# Sets `qemu` to its tree.
fetch_qemu() {
    local suites=${GUEST_QEMU_SUITES:-trixie-backports trixie}
    qemu=$cache/qemu-${suites// /+}
    cached "${qemu##*/}" unpack_closure "$suites" qemu-system-x86
}

# fetch_kernel SUITE: sets `kernel` to its tree.
fetch_kernel() {
    kernel=$cache/kernel-$1
    cached "${kernel##*/}" unpack_kernel "$1"
}

# fetch_userland SUITE "PACKAGES": sets `userland` to their tree.
fetch_userland() {
    local packages="busybox-static iproute2 ibverbs-providers ibverbs-utils $2"
    userland=$cache/userland-$1-$(digest <<<"$packages")
    cached "${userland##*/}" unpack_closure "$1" "$packages"
}
