"""`autoseg doctor`, and what it reports: the device's soundness and the machine's limits."""

import pytest
import torch
from torch.nn import functional

from autoseg import AutosegError
from autoseg.core import parallel
from autoseg.runtime import devices, machine, probe
from autoseg.runtime.devices import Runtime
from tests.helpers import LAPTOP, ok, refused

MEASURE = probe.measure  # the real one: the tests' fixture replaces it later


@pytest.fixture
def faulty_kernels(monkeypatch):
    """Convolutions that misread channels-last weights, as MPS has misread strided ones."""
    conv3d = functional.conv3d

    def misreading(x, weight, *rest):
        return conv3d(x, weight.movedim(1, -1).reshape(weight.shape) if weight.stride(1) == 1 else weight, *rest)

    monkeypatch.setattr(functional, "conv3d", misreading)


def test_it_prints_a_block_without_paths_and_leaves_nothing_behind(tmp_path):
    block = ok("doctor", "--device", "cpu").split("```")[1]
    assert all(word in block for word in (f"torch {torch.__version__}", "laptop", "fp32", "2 phantoms predicted"))
    assert "/tmp" not in block
    assert not list(tmp_path.iterdir())


def test_it_reports_a_device_that_computes_wrongly_and_a_gpu_that_goes_unused(faulty_kernels, monkeypatch):
    monkeypatch.setattr(machine, "is_available", lambda kind: kind == "cpu")
    monkeypatch.setattr(machine.platform, "system", lambda: "Linux")
    monkeypatch.setattr(machine.shutil, "which", lambda name: name)
    text = refused("doctor")
    assert "gets a network wrong" in text
    assert "a driver is present, but" in text


def test_the_probe_trusts_no_device_that_computes_wrongly(faulty_kernels):
    with pytest.raises(AutosegError, match="gets a network wrong"):
        MEASURE("cpu", "faulty")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_rounding_to_half_precision_is_no_fault(precision):
    assert 0 < probe.checked_error(Runtime("cpu", precision, True)) < 0.1


def test_a_planned_precision_that_this_processor_lacks_is_not_emulated(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_is_native", lambda precision: False)
    monkeypatch.setattr(devices, "_native_on_cpu", devices._native_on_cpu.__wrapped__)
    assert Runtime.of(LAPTOP.replace(precision="bf16")).precision == "fp32"
    assert "would emulate bf16" in caplog.text


def test_the_limits_of_cgroup_v1_count(monkeypatch, tmp_path):
    files = {
        "memberships": "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/\n",
        "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712\n",
        "memory/slurm/job_7/memory.limit_in_bytes": f"{2**28}\n",
        "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/slurm/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(parallel, "_CGROUPS", tmp_path)
    monkeypatch.setattr(parallel, "_MEMBERSHIPS", tmp_path / "memberships")
    assert (parallel.memory_bytes(), parallel.cores()) == (2**28, 1)
