# Runs one scenario: starts the model, boots the guest, and judges both.
#
# QEMU exits with 0 after a guest's panic, so its status says nothing. The guest writes its verdicts
# to a second serial port, where the kernel's messages cannot break into them.

# boot SCENARIO LINK LOG SOCKET...: the console goes to standard output.
boot() {
    local line="console=ttyS0 rdinit=/usr/bin/init panic=-1 quiet no_timer_check LINK=$2"
    # These only save time.
    line+=" mitigations=off nokaslr init_on_alloc=0 cryptomgr.notests"
    local log=$3 devices=() socket slot=0 lib=$qemu/$libraries memory
    memory=$(setting "$1" memory 1G)
    if [ "$(setting "$1" iommu no)" = yes ]; then
        devices+=(-device "intel-iommu,intremap=on,caching-mode=on")
        line+=" intel_iommu=on"
    fi
    shift 3
    # Behind a root port each function has a link speed, and an IOMMU group to itself.
    for socket; do
        slot=$((slot + 1))
        devices+=(-device "pcie-root-port,id=port$slot,chassis=$slot")
        devices+=(-device '{"driver":"vfio-user-pci","bus":"port'$slot'","socket":{"type":"unix","path":"'"$socket"'"}}')
    done
    # The model maps the guest's memory, which must therefore be shared. Two programs that poll for
    # each other need two processors.
    QEMU_MODULE_DIR=$lib/qemu timeout --foreground --kill-after 5 "${GUEST_TIMEOUT:-900}" \
        "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$qemu/usr/bin/qemu-system-x86_64" \
        -L "$qemu/usr/share/qemu" -L "$qemu/usr/share/seabios" \
        -machine q35,memory-backend=ram -object "memory-backend-memfd,id=ram,size=$memory,share=on" -m "$memory" \
        -accel tcg -cpu max,la57=off -smp 2 -nodefaults -nic none -display none -no-reboot \
        -serial stdio -serial "file:$log/verdicts" -kernel "$kernel"/boot/vmlinuz-* \
        -initrd "$scratch/initramfs" -append "$line" "${devices[@]}" </dev/null 2>"$log/qemu"
}

# run_scenario FILE LINK show|quiet
run_scenario() {
    local name log traced model result check started=$SECONDS before=$failed finished=fail
    local sockets=("$scratch/0.sock" "$scratch/1.sock") options=()
    name=$(basename "$1" .sh):$2
    log=$logs/${name/:/-}
    rm -rf "$log" "${sockets[@]}"
    mkdir "$log"
    : >"$log/verdicts"
    pack_initramfs "$1"

    # shellcheck disable=SC2046 # A list.
    "$scratch/lesser_card" "$(setting "$1" card cx8)" $(setting "$1" without '') >"$log/card"
    traced=$(setting "$1" traced '')
    [[ $trace = no && -z $traced ]] || options+=(--trace)
    timeout $((${GUEST_TIMEOUT:-900} + 30)) "$mlx5" sim serve --link "$2" --profile "$log/card" \
        --record "$log/commands" "${options[@]}" "${sockets[@]}" >"$log/model" 2>&1 &
    model=$!
    until [ -S "${sockets[-1]}" ] || ! kill -0 $model 2>/dev/null; do sleep 0.05; done

    if [ "$3" = show ]; then
        boot "$1" "$2" "$log" "${sockets[@]}" | tee "$log/console" || true
    else
        boot "$1" "$2" "$log" "${sockets[@]}" >"$log/console" || true
    fi

    while read -r result check; do
        case $result in
        finished) finished=pass ;;
        pass) verdict pass "$name $check" ;;
        note) echo "        $name $check" ;;
        *)
            verdict fail "$name $check"
            [ "$3" = show ] || awk -v check="$check" '/^=== / { on = $2 == check } on' "$log/console" | tail -n 30 | indent
            ;;
        esac
    done < <(tr -d '\r' <"$log/verdicts")
    verdict $finished "$name finished ($((SECONDS - started)) s)"
    [ $finished = pass ] || tail -n 30 "$log/console" "$log/qemu" | indent
    [ $finished = fail ] || judge "$name power_off" powered_off "$log/console"

    # The model ends when its clients have gone, and fails if they left an object or broke a rule.
    # A QEMU that printed nothing may never have connected.
    [ -s "$log/console" ] || kill $model 2>/dev/null || true
    judge "$name model" wait $model
    [ -z "$traced" ] || judge "$name traced" grep -Eq "$traced" "$log/model"
    [ $failed = "$before" ] || sed -En '/refused: |violation: |objects left: |error: /{s/ [a-z_0-9]* \{.*\}//;p}' "$log/model" | uniq | tail -n 20 | indent
}

# powered_off CONSOLE: the guest got to the end of its shutdown, and no driver complained on the way.
powered_off() {
    local last
    last=$(sed -n '/^=== power_off/,$p' "$1")
    ! grep -E 'mlx5|infiniband|Call Trace' <<<"$last" && [[ $last = *'Power down'* ]]
}

indent() {
    cut -c-240 | sed 's/^/        | /'
}
