"""Models that nnU-Net trained: a folder, a zip, or a public model's name."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import AutosegError, first_few, several, unknown
from autoseg.core.files import digest
from autoseg.core.progress import say
from autoseg.datasets.scans import Scan
from autoseg.inference.parts import MergedPipeline, Part
from autoseg.inference.segmenting import Pipeline
from autoseg.io.formats import open_source
from autoseg.nnunet.folder import ModelFolder, open_stages
from autoseg.nnunet.plans import previous_stage_of
from autoseg.nnunet.public import MODELS, PublicModel, find_public
from autoseg.nnunet.weights import family_of, obtain
from autoseg.nnunet.zips import is_nnunet_zip, model_folders, unpack
from autoseg.plans.labels import Labels
from autoseg.plans.orientation import CODES, code_of
from autoseg.plans.preparation import Preparation
from autoseg.storage.archive import is_archive
from autoseg.storage.workspace import Run

_AS_STORED = "STORED"


def is_foreign(path: Path) -> bool:
    """Returns whether a path is anything but an exported model or a fold of autoseg's."""
    return is_nnunet_zip(path) or not (is_archive(path) or Run(path).model_file.is_file())


def public_model(path: Path) -> PublicModel | None:
    """Returns the public model of that name, unless a model lies at that path. A folder of masks does not hide it."""
    return None if (path / "plans.json").is_file() or is_archive(path) else find_public(path)


@contextmanager
def open_foreign(
    path: Path, config: str | None = None, folds: Sequence[str] | None = None
) -> Iterator[list[ModelFolder]]:
    """Yields the stages of a folder, a zip, or a public model's first part. A zip's files last only that long."""
    if public := public_model(path):
        yield open_stages(obtain(public, public.parts[0]), folds or public.family.folds)
    elif path.is_file():
        with tempfile.TemporaryDirectory(prefix="autoseg-") as scratch:
            try:
                yield open_stages(_unpack_model(path, root := Path(scratch, path.name), config), folds)
            except AutosegError as error:
                raise AutosegError(str(error).replace(str(root), str(path))) from error
    elif not path.exists() and len(path.parts) == 1 and not path.suffix:
        raise AutosegError(f"{path} is no model folder or file. {unknown('public model', path.name, MODELS)}")
    else:
        yield open_stages(path, folds)


def _unpack_model(path: Path, root: Path, config: str | None) -> Path:
    """Unpacks the checkpoints of the one model that is meant, and of its coarse stage, and returns its folder."""
    unpack(path, root, lambda name: name.suffix == ".json")
    folders = {folder: folder.name.rpartition("__")[2] for folder in model_folders(root)}
    coarse = {folder: previous_stage_of(folder, name) for folder, name in folders.items()}
    meant = [f for f, name in folders.items() if (config in (name, f.name) if config else name not in coarse.values())]
    if len(meant) != 1:
        names = list(folders.values())
        choices = [f"--config {name if names.count(name) == 1 else folder.name}" for folder, name in folders.items()]
        raise several(f"{path} holds these models. Choose one:", choices)
    needed = [folder for folder, name in folders.items() if folder == meant[0] or name == coarse[meant[0]]]
    unpack(path, root, lambda name: root.joinpath(*name.parts[:-2]) in needed)
    return meant[0]


@dataclass(frozen=True)
class ForeignRequest:
    """The options that concern such a model. `build` makes a pipeline of its stages, with all the other options."""

    path: Path
    config: str | None
    folds: Sequence[str] | None
    orientation: str | None
    labels: str | Sequence[str] | None
    trust_trainer: bool
    build: Callable[[Sequence[ModelFolder]], Pipeline]

    def load(self) -> Pipeline:
        code = None if self.orientation is None else self.orientation.strip().upper()
        if code not in (None, _AS_STORED, *CODES):
            raise AutosegError(f"'{self.orientation}' is no orientation. Give one such as RAS or LPS, or stored.")
        if self.config is not None and not self.path.is_file():
            raise AutosegError("-m names the model by itself. Leave out -w and --config.")
        if public := public_model(self.path):
            if code not in (None, public.family.orientation):
                raise AutosegError(f"{self.path} was trained on {public.family.orientation}. Leave out --orientation.")
            say(f"Predicting with {self.path} ({public.family.licence}). Cite {public.citation}.")
            return self._of_public(public)
        if self.labels is not None:
            raise AutosegError("--labels is for the public models that `autoseg models` lists. Leave it out.")
        with open_foreign(self.path, self.config, self.folds) as stages:
            say(f"Predicting with {', after '.join(map(str, stages))}.")
            if code is None and (family := family_of(stages[0].path)):
                say(f"Its own tool turns scans to {(code := family.orientation)} first, and so does autoseg.")
            elif code and not (preparation := stages[0].model.preparation).keeps_file_axes:
                raise AutosegError(f"{self.path} has the reader {preparation.reader}, which needs no --orientation.")
            return self._build([_turned(stage, None if code == _AS_STORED else code) for stage in stages])

    def _build(self, stages: Sequence[ModelFolder]) -> Pipeline:
        for stage in stages:
            if not self.trust_trainer:
                stage.check_trainers()
        return self.build(stages)

    def _of_public(self, public: PublicModel) -> MergedPipeline:
        """Loads only the parts that hold a wanted label."""
        listed = [name for part in public.parts for name in part.labels]
        every = Labels(targets={name: (value,) for value, name in enumerate(listed, 1)}) if listed else None
        wanted, parts, offset = every and self._wanted(every), [], 0
        for part in public.parts:
            values = range(offset + 1, (offset := offset + len(part.labels)) + 1)
            if wanted and not set(values) & set(wanted.values):
                continue
            stages = open_stages(obtain(public, part), self.folds or public.family.folds)
            pipeline = self._build([_as_wrapped(stage, public) for stage in stages])
            wanted = wanted or self._wanted(pipeline.model.labels)
            table = np.zeros(max(pipeline.model.labels.values) + 1, wanted.mask_values.dtype)
            for index, value in zip(range(1, len(table)), values or range(1, len(table)), strict=False):
                table[index] = value if value in wanted.values else 0
            parts.append(Part(pipeline, table))
        assert wanted
        locator = self._of_public(public.locator) if public.locator and self.labels is not None else None
        maker = digest([part.pipeline.maker for part in parts], wanted, public.spacing_mm, locator and locator.maker)
        return MergedPipeline(
            parts[0].pipeline.predictors,
            (),
            maker,
            parts=parts,
            labels=wanted,
            spacing_mm=public.spacing_mm,
            locator=locator,
        )

    def _wanted(self, labels: Labels) -> Labels:
        if self.labels is None:
            return labels
        texts = self.labels.split(",") if isinstance(self.labels, str) else self.labels
        if not (names := {labels.find(str(text).strip()) for text in texts if str(text).strip()}):
            raise AutosegError("--labels names no label. Give some, such as liver,spleen, or leave it out.")
        return Labels(targets={name: values for name, values in labels.targets.items() if name in names})


def _turned(stage: ModelFolder, code: str | None) -> ModelFolder:
    return replace(stage, model=stage.model.replace(preparation=stage.model.preparation.replace(orientation=code)))


def _as_wrapped(stage: ModelFolder, public: PublicModel) -> ModelFolder:
    """Returns the stage with its wrapper's settings in place of nnU-Net's."""
    preparation, config = stage.model.preparation, stage.model.configuration
    window = config.window.replace(
        overlap=public.overlap, mirror_axes=config.window.mirror_axes if public.family.mirror else ()
    )
    channel = preparation.channels[0].replace(name=public.modality)
    preparation = preparation.replace(channels=(channel, *preparation.channels[1:]))
    model = stage.model.replace(preparation=preparation, configuration=config.replace(window=window))
    return _turned(replace(stage, model=model), public.family.orientation)


def check_one_orientation(preparation: Preparation, scans: Sequence[Scan]) -> None:
    """Refuses scans of several orientations for a model that sees them as stored, as it can suit only one of those."""
    if not preparation.keeps_file_axes or len(scans) == 1:
        return
    names = defaultdict(list)
    for scan in scans:
        with suppress(AutosegError):  # it fails by itself when its turn comes
            names[code_of(open_source(scan.sources[0]).grid)].append(scan.name)
    if len(names) > 1:
        raise several(
            "This model sees a scan's axes as they are stored, so left and right would swap in some of these. Give "
            "--orientation with that of its training scans, or --orientation stored to run them as nnU-Net would.",
            [f"{code}: {first_few(cases)}" for code, cases in names.items()],
        )
