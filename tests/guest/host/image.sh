# Builds the guest's initramfs from archives of Debian's files, which are cached, and one of ours.

libraries=usr/lib/x86_64-linux-gnu

# archive DIRECTORY: writes it to standard output.
archive() {
    (cd "$1" && find . | "$busybox" cpio -o -H newc -R 0:0 2>/dev/null)
}

# add_module NAME DIRECTORY: copies a module and those it depends on, uncompressed.
add_module() {
    local file needed
    [ -e "$2/$1.ko" ] && return
    file=$(find "$kernel" -name "${1//_/[-_]}.ko" -o -name "${1//_/[-_]}.ko.xz")
    [ -n "$file" ] || die "the kernel in $kernel has no module $1"
    if [[ $file = *.xz ]]; then "$busybox" xzcat "$file"; else cat "$file"; fi >"$2/$1.ko"
    for needed in $("$busybox" strings "$2/$1.ko" | sed -n 's/^depends=//p' | tr ,- ' _'); do
        add_module "$needed" "$2"
    done
}

# pack_stock DIRECTORY: leaves there `cpio`, the archive of Debian's programs and modules.
pack_stock() {
    local root=$1/root file module release
    release=$(basename "$kernel"/boot/vmlinuz-*)
    release=${release#vmlinuz-}
    mkdir -p "$root"/{dev,etc,proc,sys,tmp,usr/bin,usr/lib64,"$libraries","usr/lib/modules/$release"}
    ln -s usr/bin usr/lib usr/lib64 "$root"
    ln -s usr/bin "$root/sbin"

    # Older suites keep some files outside /usr.
    local search=$userland/$libraries:$userland/$libraries/ucx:$userland/${libraries#usr/} loader
    loader=$(find "$userland" -type f -name ld-linux-x86-64.so.2)
    cp "$loader" "$root/usr/lib64"
    (
        shopt -s nullglob
        cd "$userland"
        cp {usr/,}bin/{busybo[x],i[p],ibv_*,ib_*_bw,ib_*_lat,rpin[g],ucx_inf[o],ucx_perftes[t]} "$root/usr/bin"
        cp -L {usr/,}"${libraries#usr/}"/{libgcc_s,libm,libmlx5}.so.? "$root/$libraries"
        cp -L --parents etc/libibverbs.d/mlx5.driver "$libraries"/{libibverbs/libmlx5-*.so,ucx/libuct_ib*.so.?} "$root"
    )
    find "$root/usr/bin" "$root/$libraries" -type f ! -name busybox \
        -exec "$loader" --library-path "$search" --list {} \; | awk '$2 == "=>" { print $3 }' | sort -u >"$1/needed"
    while read -r file; do
        [[ $file = "$userland"/* ]] || die "a guest program needs $file, which is not in $userland"
        [[ ${file#"$userland"} = */ucx/* ]] || cp -L "$file" "$root/$libraries"
    done <"$1/needed"
    # `mlx5 probe` reads the version of rdma-core from the name of the file behind this link.
    file=$(readlink "$userland/$libraries/libibverbs.so.1")
    mv "$root/$libraries"/{libibverbs.so.1,"$file"}
    ln -s "$file" "$root/$libraries/libibverbs.so.1"

    for module in mlx5_ib ib_uverbs ib_ipoib ib_umad rdma_ucm vfio_pci vfio_iommu_type1; do
        add_module $module "$root/usr/lib/modules/$release"
    done
    "$busybox" depmod -b "$root" "$release"
    archive "$root" >"$1/cpio"
    rm -r "$root" "$1/needed"
}

# pack_python DIRECTORY: leaves there `cpio`, the archive of Python, rdma-core's tests and the
# programs that they call.
pack_python() {
    local root=$1/root
    local loader=("$userland/$libraries/ld-linux-x86-64.so.2" --library-path "$userland/$libraries")
    mkdir -p "$root"/{suite,usr/bin,"$libraries"}
    cp -a "$userland"/usr/lib/python3* "$root/usr/lib"
    rm -r "$root"/usr/lib/python3/dist-packages/scapy/{contrib,layers/tls,modules}
    cp -L "$userland"/usr/bin/{python3,rdma} "$userland/usr/sbin/devlink" "$root/usr/bin"
    cp -r "$userland/usr/share/doc/rdma-core/tests" "$root/suite"
    gunzip "$root"/suite/tests/*.gz
    find "$root/usr/bin" "$root/usr/lib" -type f \( -name '*.so' -o -perm -u+x ! -name '*.py' \) \
        -exec "${loader[@]}" --list {} \; 2>/dev/null |
        awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u | xargs -d '\n' cp -L -t "$root/$libraries"
    # Compiling in the guest would take minutes.
    PYTHONHOME=$userland/usr "${loader[@]}" "$userland/usr/bin/python3" -B -m compileall -q \
        --invalidation-mode unchecked-hash -s "$root" -p / "$root"
    archive "$root" >"$1/cpio"
    rm -r "$root"
}

# Builds what the guest runs of ours into $scratch/ours, and sets `mlx5` to the program.
build_programs() {
    local profile=${GUEST_PROFILE:-dev} bin=$scratch/ours/usr/bin
    local built=$target/${profile/#dev/debug} examples=(embedder multi_lane rc_pingpong rping transfer_engine uc_xrc_pingpong) example
    cargo build --quiet --manifest-path "$repo/Cargo.toml" --profile "$profile" --workspace --bin mlx5 \
        "${examples[@]/#/--example=}" --example={command_comparison,lesser_card}
    mkdir -p "$bin"
    cp "$built/mlx5" "$built"/examples/{command_comparison,lesser_card} "$scratch"
    mlx5=$scratch/mlx5
    strip -o "$bin/mlx5" "$mlx5"
    for example in "${examples[@]}"; do
        strip -o "$bin/$example" "$built/examples/$example"
    done
    mv "$bin/rping" "$bin/our_rping"
    cc -O1 -Wall -Werror -o "$bin/verify" "$here/inside/verify.c" -libverbs -lmlx5
    cc -O1 -Wall -Werror -shared -fPIC -o "$bin/old_kernel.so" "$here/inside/old_kernel.c"
    cp "${added[@]}" "$here"/inside/{init,helpers.sh} "$bin"
    cp -r "$here"/{scenarios,rdma_core} "$scratch/ours"
    printf %s "$tests" >"$scratch/ours/rdma_core/wanted"
}

# add_archive PACKER: appends to $scratch/initramfs what that function packs of Debian's files.
add_archive() {
    local name
    name=image-$({ declare -f "$1" && cat "$kernel/versions" "$userland/versions"; } | digest)
    cached "$name" "$1"
    cat "$cache/$name/cpio" >>"$scratch/initramfs"
}

# pack_initramfs SCENARIO: writes $scratch/initramfs.
pack_initramfs() {
    local packages
    packages=$(setting "$1" packages "perftest rdmacm-utils ucx-utils")
    fetch_kernel "$(setting "$1" kernel "${GUEST_KERNEL_SUITE:-trixie}")"
    fetch_userland "$(setting "$1" suite "${GUEST_SUITE:-trixie}")" "$packages"
    busybox=$(find "$userland" -type f -path '*/bin/busybox')
    : >"$scratch/initramfs"
    add_archive pack_stock
    [[ $packages != *python3-pyverbs* ]] || add_archive pack_python
    tr -d '\r' <"$1" >"$scratch/ours/scenario.sh"
    archive "$scratch/ours" >>"$scratch/initramfs"
}
