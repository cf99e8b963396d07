"""The public models' weights: those that their wrappers installed, or else a download."""

import os
import re
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import platformdirs
from filelock import FileLock

from autoseg.core.download import fetch
from autoseg.core.errors import AutosegError
from autoseg.core.files import digest, partial_prefix, sweep
from autoseg.core.progress import warn
from autoseg.nnunet.public import GITHUB, MODELS, Family, Location, Part, PublicModel
from autoseg.nnunet.zips import model_folders, unpack


def installed(model: PublicModel, part: Part) -> Path | None:
    """Returns the part's model folder, if it is on this machine."""
    roots = [root for location in model.family.locations if (root := _root_of(location))]
    for root in (*roots, _own_root(part)):
        for folder in model_folders(root / part.folder):
            # Only a wrapper that names its folders alike across releases has to show that these are the right weights.
            is_right = root == _own_root(part) or part.labels or family_of(folder) == model.family
            if is_right and any(folder.glob("fold_*/checkpoint_*.pth")):
                return folder
    return None


def obtain(model: PublicModel, part: Part) -> Path:
    """Returns the part's model folder, after downloading it if it is not here."""
    if folder := installed(model, part):
        return folder
    target, mirror = _own_root(part), os.environ.get("AUTOSEG_MIRROR") or GITHUB
    if not mirror.lower().startswith(("http://", "https://")):
        raise AutosegError(f"AUTOSEG_MIRROR={mirror} is no web address. Begin it with https://.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            sweep(target.parent)
            url, download = f"{mirror.rstrip('/')}/{part.address}", target.with_suffix(".zip.part")
            warn(f"Downloading {url}\nIts licence is {model.family.licence}. Cite {model.citation}.")
            fetch(url, download)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=partial_prefix()) as scratch:
                try:
                    unpack(download, unpacked := Path(scratch, "model"))
                except AutosegError as error:
                    if isinstance(error.__cause__, OSError):
                        raise
                    download.unlink()
                    raise AutosegError(f"{url} gave no whole zip of a model. Try again.") from error
                unpacked.rename(target)
            download.unlink()
    if folder := installed(model, part):
        return folder
    raise AutosegError(f"{target} lacks the model's files. Remove it, and the same command downloads them again.")


def family_of(folder: Path) -> Family | None:
    """Returns the family that a model folder belongs to, if its place or its files show one."""
    folder = folder.resolve()
    for model in MODELS.values():
        if any(folder.is_relative_to(_own_root(part).resolve()) for part in model.parts):
            return model.family
        if any(part.labels and folder.parent.name == part.folder for part in model.parts):
            return model.family
        for name, pattern in model.family.signs:
            with suppress(OSError):
                if re.search(pattern, (folder / name).read_text(errors="replace")):
                    return model.family
    return None


def _own_root(part: Part) -> Path:
    return platformdirs.user_data_path("autoseg") / "models" / f"{Path(part.address).stem}-{digest(part.address)[:8]}"


def _root_of(location: Location) -> Path | None:
    if location.variable:
        return Path(value, location.folder) if (value := os.environ.get(location.variable)) else None
    if location.package:  # which is found, and not imported
        spec = find_spec(location.package)
        return Path(spec.origin).parent / location.folder if spec and spec.origin else None
    return Path.home() / location.folder
