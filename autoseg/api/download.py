"""`autoseg download`: the only use of the network beside pretrained weights."""

import hashlib
import shlex
import tarfile
import tempfile
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from autoseg.core.download import fetch
from autoseg.core.errors import AutosegError, unknown
from autoseg.core.files import partial_prefix, sweep
from autoseg.core.progress import Progress, say
from autoseg.datasets.decathlon import TASKS, URL, find_task
from autoseg.workflows.arguments import PathLike, to_path


def download(task: str, folder: PathLike = ".", *, mirror: str = URL) -> Path:
    """Fetches a task of the Medical Segmentation Decathlon into `folder`, and returns the dataset's path."""
    if (name := find_task(task)) is None:
        raise unknown("task", task, TASKS)
    if not mirror.lower().startswith(("http://", "https://")):
        raise AutosegError(f"--mirror {mirror} is no web address. Begin it with https://.")
    root = to_path(folder)
    target, part = root / name, root / f"{name}.tar.part"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f".{name}.lock"):
        sweep(root)
        if target.exists():
            if not (target / "dataset.json").is_file():
                raise AutosegError(f"{target} exists and is not the dataset. Move it away, or choose another -o.")
            say(f"{target} is already there.")
        else:
            fetch(f"{mirror.rstrip('/')}/{name}.tar", part)
            with part.open("rb") as file:
                found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            if found != TASKS[name]:
                part.unlink()
                raise AutosegError(f"The download of {name} has the checksum {found}, not {TASKS[name]}. Try again.")
            _unpack(part, target)
            part.unlink()
            say("The Decathlon's data is under CC BY-SA 4.0. Cite Antonelli et al., Nature Communications 2022.")
    say(f"Next: autoseg plan {shlex.quote(str(target))}")
    return target


def _unpack(path: Path, target: Path) -> None:
    """Unpacks beside the target, which appears only when it is whole."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=partial_prefix()) as scratch:
        try:
            with tarfile.open(path) as archive, Progress("Unpacking") as progress:
                for done, member in enumerate(members := archive.getmembers(), 1):
                    name = PureWindowsPath(member.name)
                    if name.anchor or ".." in name.parts or not (member.isfile() or member.isdir()):
                        raise AutosegError(f"{path} holds {member.name!r}, a link or a path that leaves its folder.")
                    if member.isfile() and not name.name.startswith("._"):
                        archive.extract(member, scratch, set_attrs=False)
                    progress.update(done / len(members), f"{done}/{len(members)}")
        except tarfile.TarError as error:
            raise AutosegError(f"{path} cannot be unpacked ({error}). Remove it, and try again.") from error
        Path(scratch, target.name).rename(target)
