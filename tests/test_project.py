import ast
import configparser
import re
import subprocess
import sys
from pathlib import Path

import pytest

import autoseg
from autoseg import AutosegError
from autoseg.core import parallel
from autoseg.core.units import format_duration, parse_duration, parse_gigabytes

ROOT = Path(__file__).parents[1]
STAGES = ("planners", "trainers", "inference")
LAYERS = (
    *("core", "plans", "io", "images", "datasets", "networks", "runtime", "nnunet", "meshes", "evaluation", "storage"),
    *("reports", "angiography", "inference", "planners", "trainers", "cells", "workflows", "api", "cli"),
    *("__init__", "__main__"),
)
SOURCES = [path.relative_to(ROOT) for folder in ("autoseg", *STAGES) for path in (ROOT / folder).rglob("*.py")]


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_package_imports_only_those_before_it():
    for path in SOURCES:
        package = Path(path.parts[path.parts[0] == "autoseg"]).stem
        used = {name.split(".")[1] for name in imports(path) if name.startswith("autoseg.")} & set(LAYERS)
        allowed = set(LAYERS[: LAYERS.index(package) + 1])
        if package in STAGES:
            allowed -= set(STAGES) - {package, "inference" if package == "trainers" else package}
        assert used <= allowed, path


def test_api_and_cli_hold_one_file_a_command_and_nothing_else():
    commands = set(autoseg.__all__) - {"AutosegError", "Predictor"}
    for package in ("api", "cli"):
        assert {path.stem for path in (ROOT / "autoseg" / package).glob("[!_]*.py")} == commands


def test_the_product_uses_no_pickles_no_network_and_no_nnunet():
    banned = {"pickle", "socket", "urllib", "http", "requests", "nnunetv2", "dynamic_network_architectures"}
    for path in SOURCES:
        allowed = {"urllib", "http"} if path.name == "download.py" else set()
        assert {name.split(".")[0] for name in imports(path)} & banned <= allowed, path
        text = (ROOT / path).read_text()
        assert "allow_pickle" not in text, path
        assert " torch.save(" not in text or path == Path("autoseg/nnunet/export.py"), path  # nnU-Net needs a pickle
        loads = [line for line in text.splitlines() if re.search(r"\btorch\.load\(|get_state_dict\(", line)]
        assert all("weights_only=True" in line for line in loads), path


def test_only_its_own_commands_depend_on_cells():
    for path in SOURCES:
        assert "cells" in str(path) or not any(name.startswith("autoseg.cells") for name in imports(path)), path


def test_every_package_is_listed_for_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {".".join(("autoseg",) * (path.parts[0] in STAGES) + path.parts[:-1]) for path in SOURCES}
    assert set(setup["options"]["packages"].split()) == found


@pytest.mark.parametrize("command", [["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autoseg", *command], capture_output=True, text=True, check=True
    )
    assert "Usage" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("10m", 600), ("6h", 21600), ("1h30m", 5400), ("1.5 H", 5400), ("10 min", 600)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize("text", ["", "10", "0s", "-5m", "ten", "5ms", "1,5h", "1:30", float("nan")])
def test_a_duration_that_is_unclear_is_refused(text):
    with pytest.raises(AutosegError, match="is not a time"):
        parse_duration(text)


def test_memory_sizes():
    assert [parse_gigabytes(text) for text in ("24GB", "24 gb", "24", "24GiB", "8192MB")] == [24, 24, 24, 24, 8]
    with pytest.raises(AutosegError, match="24GB"):
        parse_gigabytes("24000")


@pytest.mark.skipif(not Path("/proc/self/cgroup").exists(), reason="cgroups are Linux's")
def test_a_containers_limits_count(monkeypatch, tmp_path):
    monkeypatch.setattr(parallel, "_CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert parallel.memory_bytes() > 2**28
    (tmp_path / "memory.max").write_text(f"{2**28}\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (parallel.memory_bytes(), parallel.cores(), parallel.workers()) == (2**28, 1, 1)
