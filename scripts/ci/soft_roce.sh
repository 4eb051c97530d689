#!/usr/bin/env bash
# Runs rdma_tests.sh and a short fault campaign over verbs, with Soft-RoCE in a virtual machine that
# has no network device. It shows that RDMA is right, and nothing of its speed.
# Usage: soft_roce.sh [tests|campaign] [arguments of pytest]. By default both run.
#
# It needs Debian 12 on x86-64 with qemu-system-x86, the .venv of `scripts/run.py install`, and minio
# on PATH. It downloads a kernel and a few packages, and installs none. The guest runs this machine's
# programs, from a read-only view of its files.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
only=
if [[ ${1:-} =~ ^(tests|campaign)$ ]]; then
    only=$1
    shift
fi
[[ $only == tests ]] || minio=$(command -v minio) || {
    echo "no minio on PATH: install conda-forge's minio-server" >&2
    exit 2
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2; exit}')
(
    cd "$work"
    apt-get download -qq "$kernel" busybox-static ibverbs-providers iproute2 libmnl0 libcap2
    for package in ./*.deb; do dpkg-deb -x "$package" packages; done
)
busybox=$work/packages/bin/busybox
version=${kernel#linux-image-}
"$busybox" depmod -b "$work/packages" "$version"

# The first root has only what it takes to mount this machine's.
modules=lib/modules/$version
mkdir -p "$work"/first/{bin,host,$modules}
cp "$busybox" "$work/first/bin"
cp "$work/packages/$modules/modules.dep" "$work/first/$modules"
grep -E '/(9p|9pnet_virtio|virtio_pci|crc32_generic|ib_uverbs|rdma_rxe)\.ko:' \
    "$work/packages/$modules/modules.dep" | tr -s ': ' '\n' | sort -u |
    (cd "$work/packages/$modules" && xargs cp --parents -t "$work/first/$modules")
cat > "$work/first/init" << EOF
#!/bin/busybox sh
export PATH=/bin
/bin/busybox --install -s /bin
modprobe -a virtio_pci 9pnet_virtio 9p crc32_generic ib_uverbs rdma_rxe
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
mount -t tmpfs tmpfs /host/dev/shm
ip link set lo up
chroot /host /bin/bash $work/guest.sh
echo "the guest ended with status \$?"
poweroff -f
EOF
chmod +x "$work/first/init"
(cd "$work/first" && find . | "$busybox" cpio -o -H newc > ../initrd 2> /dev/null)

# Opening a file of that view is slow, so the guest keeps what each NIXL process imports in memory.
.venv/bin/python -m compileall -q gpucache tests
often_read=("$PWD/gpucache" "$(.venv/bin/python -c 'import os; print(os.path.dirname(os.__file__))')")
often_read+=("$PWD"/.venv/lib/*/site-packages/{numpy,numpy.libs,nixl_cu1?,nixl_cu1?.libs})
tar -cPf "$work/often_read.tar" --exclude={'*/test','*/tests','*.opt-?.pyc','*.a'} \
    --exclude="${often_read[1]}/site-packages" "${often_read[@]}"

# NIXL's wheel has a libibverbs under a name of its own, and no driver for Soft-RoCE.
libraries=$work/packages/usr/lib/x86_64-linux-gnu
ln -s "$PWD"/.venv/lib/*/site-packages/nixl_cu*.libs/libibverbs-* "$libraries/libibverbs.so.1"
cat > "$work/guest.sh" << EOF
set -e
tar -xf $work/often_read.tar -C /dev/shm 2> /dev/null
for folder in ${often_read[*]@Q}; do mount --bind "/dev/shm\$folder" "\$folder"; done
cd $(printf %q "$PWD")
export PATH=/usr/sbin:/usr/bin:/bin TMPDIR=/dev/shm HOME=/dev/shm PYTHONPATH=\$PWD
export LD_LIBRARY_PATH=$libraries RDMAV_DRIVERS=$libraries/libibverbs/librxe UCX_IB_GID_INDEX=1
# On QEMU 7.2's emulated AVX2, NumPy's argsort gives wrong orders.
export NPY_DISABLE_CPU_FEATURES=X86_V3
ulimit -l unlimited -n 65536
\$(find $work/packages -name rdma -type f) link add rxe0 type rxe netdev lo
source $work/commands.sh
EOF

# The emulated processor is too slow for leases and timeouts. So the guest is told that its clock
# ticks $1 times as fast as it does, which slows its time by as much. Its commands come on stdin.
run_guest() {
    cat > "$work/commands.sh"
    clock_khz=$(awk -v times="$1" '/cpu MHz/ {printf "%d", times * 1000 * $4; exit}' /proc/cpuinfo)
    clock="tsc_early_khz=$clock_khz tsc=reliable clocksource=tsc"
    qemu-system-x86_64 -accel tcg -cpu max,la57=off -smp 2 -m 6G -nic none -nographic -no-reboot \
        -kernel "$work/packages/boot/vmlinuz-$version" -initrd "$work/initrd" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off norandmaps $clock" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        < /dev/null | tee "$work/console"
    grep -q "the guest ended with status 0" "$work/console"
}

[[ $only == campaign ]] || run_guest 5 << EOF
scripts/ci/rdma_tests.sh --card -p no:cacheprovider --color=no --timeout 1200 ${*@Q}
EOF

# The guest's files end with it, so it prints the end of each log if the campaign fails.
[[ $only == tests ]] || run_guest 15 << EOF
PATH=\$PATH:$(printf %q "${minio%/*}") .venv/bin/python scripts/ci/campaign.py \\
    --card --minutes 1 --output /dev/shm/campaign || { tail -n 40 /dev/shm/campaign/*.log; exit 1; }
EOF
