"""Loading in worker processes."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from autoseg import AutosegError
from autoseg.trainers import loading
from autoseg.trainers.sampling import Sampler
from tests.trainers.test_augmentation import cached, model

pytestmark = pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="workers are forked")


@pytest.fixture
def cases():
    return [cached(Path(str(n)), np.random.default_rng(n).integers(3, size=(9, 20, 18 + n))) for n in range(3)]


@pytest.fixture
def sampler(cases):
    return Sampler(cases, model(name="2d", batch_size=5).configuration, 0)


def test_processes_give_each_step_the_crops_that_one_would(sampler):
    with loading.in_processes(sampler, 7, 3) as stream:
        for step in range(7, 15):
            found, expected = next(stream), sampler.crops(step)
            assert found.seed == expected.seed
            assert torch.equal(found.images, expected.images)
    assert not multiprocessing.active_children()


def test_a_process_of_several_loads_its_own_samples_alone(cases, sampler):
    part, whole = Sampler(cases, sampler._configuration, 0, slice(2, 4)).crops(3), sampler.crops(3)
    assert torch.equal(part.affines, whole.affines[2:4])
    assert torch.equal(part.images, whole.images[2:4, :, : part.images.shape[2], : part.images.shape[3]])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL")],
)
def test_a_dead_process_ends_the_stream_with_its_cause(sampler, monkeypatch, capfd, fault, cause):
    crops = sampler.crops
    monkeypatch.setattr(sampler, "crops", lambda step: fault() if step == 5 else crops(step))
    with pytest.raises(AutosegError, match=cause), loading.in_processes(sampler, 0, 2) as stream:
        list(stream)
    assert not multiprocessing.active_children()
    assert capfd.readouterr() == ("", "")


def test_workers_end_when_a_script_without_a_main_guard_is_killed(cases, sampler):
    Path("script.py").write_text(f"""
import multiprocessing, os, pathlib, signal
from autoseg.plans.configuration import Configuration
from autoseg.trainers import cache, loading, sampling
configuration = Configuration.model_validate_json({sampler._configuration.model_dump_json()!r})
sampler = sampling.Sampler([cache.CachedCase(pathlib.Path("0/case"))], configuration, 0)
with loading.in_processes(sampler, 0, 2) as stream:
    next(stream)
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
""")
    # The workers hold the pipe open for as long as they live.
    workers = subprocess.run([sys.executable, "script.py"], stdout=subprocess.PIPE, timeout=120).stdout.split()
    assert len(workers) == 2


def test_too_little_shared_memory_means_threads(sampler, monkeypatch):
    monkeypatch.setattr(loading.shutil, "disk_usage", lambda path: psutil.disk_usage(path)._replace(free=1000))
    assert loading._processes_for(sampler.crops(0), 4) == 0


def test_the_processes_leave_the_root_logger_alone(sampler, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with loading.in_processes(sampler, 0, 1) as stream:
        next(stream)
    assert not logging.root.handlers
