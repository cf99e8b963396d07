import shutil

import pytest

from autoseg.runtime import machine, probe
from tests.helpers import LAPTOP, ok, plain_dataset

ON_THE_CPU = {"test_faults", "test_distributed", "test_released", "test_plan", "test_train"}


@pytest.fixture(scope="session", autouse=True)
def fixed_machine(tmp_path_factory):
    """Plans must not depend on how fast, or how busy, the machine under the tests is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(probe, "measure", lambda kind, name: (LAPTOP.replace(kind=kind), True))
        yield


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests use a GPU if there is one, but for those that need the CPU's exact sums or a machine without a GPU."""
    if request.path.stem in ON_THE_CPU or request.node.get_closest_marker("on_the_cpu"):
        monkeypatch.setattr(machine, "is_available", lambda kind: kind == "cpu")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, fixed_machine):
    """A workspace with fold 0 trained on balls, whose labels are 205 and 850. Tests must not change it."""
    root = tmp_path_factory.mktemp("trained")
    ok("plan", plain_dataset(root / "balls", values=(205, 850)), "-w", root / "workspace", "--time", "20s")
    ok("train", "--fold", 0, "-w", root / "workspace", "--steps", 80)
    return root / "workspace"


@pytest.fixture(scope="session")
def cascades(tmp_path_factory, fixed_machine):
    """The same with both 3D cascades and their coarse stage."""
    root = tmp_path_factory.mktemp("cascades")
    ok("plan", plain_dataset(root / "balls", values=(205, 850)), "-w", root / "workspace", "--time", "20s")
    for name in ("3d_cascade_fullres", "3d_candidate"):
        ok("train", "--fold", 0, "-w", root / "workspace", "--config", name, "--steps", 80)
    return root / "workspace"


@pytest.fixture
def workspace(trained, tmp_path):
    """A copy of `trained`, as the only workspace under runs/."""
    return shutil.copytree(trained, tmp_path / "runs" / "balls")


@pytest.fixture
def dataset(tmp_path):
    return plain_dataset(tmp_path / "data")
