"""The zips of `nnUNetv2_export_model_to_zip`, and any other zip around a model folder."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath, PureWindowsPath

from autoseg.core.errors import AutosegError, unwritable
from autoseg.core.files import check_unpacked_size

_NEEDED = re.compile(r"(plans|dataset|version|model_version)\.json|checkpoint_(final|best)\.pth")


def model_folders(root: Path) -> list[Path]:
    """Returns the folders at or under `root` that hold a model's plans, as deep as nnU-Net's results go."""
    return sorted(found.parent for depth in ("", "*/", "*/*/", "*/*/*/") for found in root.glob(f"{depth}plans.json"))


def is_nnunet_zip(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return any(PureWindowsPath(name).name == "plans.json" for name in archive.namelist())
    return False


def unpack(path: Path, folder: Path, wanted: Callable[[PurePath], bool] = lambda name: True) -> None:
    """Unpacks those of the files that prediction reads which are `wanted`."""
    check_unpacked_size(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PureWindowsPath(member.filename): member for member in archive.infolist()}
            if not any(name.name == "plans.json" for name in members):
                raise zipfile.BadZipFile("it holds no plans.json")
            for name, member in members.items():
                if name.anchor or ".." in name.parts:
                    raise AutosegError(f"{path} holds '{name}', a path that leaves its folder. Do not trust this file.")
                is_spare = name.name == "checkpoint_best.pth" and name.with_name("checkpoint_final.pth") in members
                if _NEEDED.fullmatch(name.name) and not is_spare and wanted(name):
                    (file := folder.joinpath(*name.parts)).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, file.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise AutosegError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise unwritable(folder, error) from error
