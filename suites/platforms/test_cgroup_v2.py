"""A real cgroup v2 limit of 800 MB, in an emulated machine that has this one's files.

As in Kubernetes, running out kills every process of the group.
"""

import json
import shlex
import shutil
import sys

import pytest

MODULES = (
    "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci 9pnet 9pnet_virtio netfs fscache 9p"
)
INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir /host
/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=1048576 host /host
/busybox mount -t 9p -o trans=virtio results /host{results}
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t cgroup2 cgroup /host/sys/fs/cgroup
/busybox mount -t devtmpfs dev /host/dev
/busybox mkdir /host/dev/shm
/busybox mount -t tmpfs shm /host/dev/shm
/busybox chroot /host /bin/sh {results}/script
/busybox poweroff -f
"""
SCRIPT = """
export TMPDIR=/dev/shm PATH=/usr/bin:/bin
cd {results}
echo +memory > /sys/fs/cgroup/cgroup.subtree_control
contained() {{
    name=$1 group=/sys/fs/cgroup/$1; shift
    mkdir $group; echo 800000000 > $group/memory.max; echo 1 > $group/memory.oom.group
    sh -c "echo \\$\\$ > $group/cgroup.procs; exec \\"\\$@\\"" sh "$@" 2>&1 | cat > $name.output
    cat $group/memory.events > $name.events
}}
contained flatload {python} {jobs} leak flatload
contained torch {python} -m flatload doctor --json report.json {jobs} leak torch 0.1
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory, downloads, jobs, run):
    results, root = tmp_path_factory.mktemp("results"), tmp_path_factory.mktemp("initramfs")
    shutil.copy(shutil.which("busybox"), root)
    for name in MODULES.split():
        shutil.copy(next(downloads.glob(f"kernel/lib/modules/**/{name}.ko")), root)
    (root / "init").write_text(INIT.format(modules=MODULES, results=results))
    (root / "init").chmod(0o755)
    (results / "script").write_text(
        SCRIPT.format(results=results, python=shlex.quote(sys.executable), jobs=shlex.quote(jobs))
    )
    run("sh", "-c", f"find . | cpio --quiet -o -H newc > {results}/initramfs", cwd=root)
    options = f"""
        -nographic -no-reboot -nic none -m 4G -smp 2 -cpu max -append console=ttyS0
        -kernel {next(downloads.glob("kernel/boot/vmlinuz*"))} -initrd {results}/initramfs
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
        -virtfs local,path={results},mount_tag=results,security_model=none
    """
    (results / "console").write_text(run("qemu-system-x86_64", *options.split(), input=""))
    return results


def kills(results, name):
    return int(dict(line.split() for line in (results / f"{name}.events").read_text().splitlines())["oom_kill"])


def test_a_leak_of_1_2_gib_finishes_with_default_options(results):
    output = (results / "flatload.output").read_text()
    print(output)
    assert kills(results, "flatload") == 0 and json.loads(output.splitlines()[-1])["replaced"] > 0


def test_torchs_loader_is_killed_and_the_doctor_has_reported_by_then(results):
    report = json.loads((results / "report.json").read_text())
    assert kills(results, "torch") >= 4 and report["exit_status"] is None
    assert report["verdict"] == "growing" and report["findings"][0]["cause"] == "worker-growth"
    assert "worker-growth" in (results / "torch.output").read_text()
