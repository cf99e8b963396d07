"""Drafting the unlabelled scans' masks, and ranking them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal

from autoseg.core.errors import AutosegError, first_few
from autoseg.core.progress import Progress, say, warn
from autoseg.datasets.cases import Case, Dataset
from autoseg.datasets.scans import Scan, load_scan
from autoseg.inference.ranking import rank, thumbnail_of
from autoseg.inference.segmenting import Pipeline
from autoseg.inference.stage import OnProgress
from autoseg.io.editors import encode_label_descriptions
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.provenance import ScanIdentity
from autoseg.reports.sheets import encode_csv
from autoseg.reports.volumes import measure_mask
from autoseg.runtime.devices import memory_guard
from autoseg.storage.contents import Contents
from autoseg.storage.drafts import Draft, Drafts
from autoseg.storage.outputs import save_result
from autoseg.storage.workspace import Workspace
from autoseg.workflows.copies import KnownScans, identity_of
from autoseg.workflows.unlabelled import Unlabelled, scan_key


@dataclass(frozen=True)
class Suggestion:
    case: str
    scan: Path
    draft: Path
    uncertainty: float  # 0 to 1
    novelty: float  # 0 to 1: how unlike the scans before it this one looks
    warning: str  # why the scan or the draft is unlike the model's training cases, if it is


@dataclass(frozen=True)
class Suggesting:
    space: Workspace
    dataset: Dataset
    fingerprint: Fingerprint
    known: KnownScans
    pipeline: Pipeline
    drafts: Drafts
    source: Path | None

    def suggest(self, unlabelled: Unlabelled) -> tuple[list[Suggestion], list[str]]:
        """Returns the scans whose drafts are untouched, the best first, and why others have no draft."""
        labelled, problems = [case.name for case in self.dataset.cases], list(unlabelled.problems)
        for name in labelled:
            if not self.drafts.saved(name):
                self.drafts.clear(name, "replaced")
        due, corrected, contents = [], [], Contents(self.space.cache)
        with suppress(AutosegError):  # at once, since each call that meets a new file writes all known digests
            contents.of(Case(scan, ()) for scan in unlabelled.scans)
        with Progress("Drafting") as progress:
            for number, scan in enumerate(unlabelled.scans):
                try:
                    with memory_guard(f"Crop {scan.path}, or use a larger machine."):
                        on_progress = progress.part(number, len(unlabelled.scans), scan.name)
                        state = self._draft(scan, scan_key(contents, scan), on_progress)
                        if state == "due":
                            due.append(scan)
                        elif state == "corrected":
                            corrected.append(scan.name)
                except AutosegError as error:
                    problems.append(str(error))
        if corrected:
            accept = f"autoseg accept{self.space.option}"
            say(f"You have corrected the drafts of {first_few(corrected)}. `{accept}` makes them labels.")
        suggestions = self._ranked(due, [*labelled, *corrected], unlabelled.patient_of)
        self._write_tables(suggestions)
        return suggestions, problems

    def _draft(self, scan: Scan, key: str, on_progress: OnProgress) -> Literal["due", "corrected", "copy"]:
        """Brings the scan's draft up to date, and returns whether the scan still wants labelling."""
        pipeline, drafts, model = self.pipeline, self.drafts, self.pipeline.model
        old, source = drafts.records.get(scan.name), str(self.source.resolve()) if self.source else None
        is_current = old and (old.scan, old.model, old.source) == (key, pipeline.maker, source)
        is_current = is_current and drafts.path(scan.name).exists()
        if (saved := drafts.saved(scan.name)) and old and old.scan != key:
            raise AutosegError(f"{saved[0]} is yours, and is not of {scan.path} as that is now. Move it away.")
        identity = old.identity if old and old.scan == key else None
        if identity and self._is_copy(scan, identity):
            return "copy"
        if identity and is_current and not saved:
            return "due"
        volume = load_scan(scan, model.preparation.channel_names, model.admit)
        if not identity and self._is_copy(scan, identity := identity_of(volume)):
            return "copy"
        if old and drafts.corrected(scan.name, volume):
            return "corrected"
        if is_current:
            return "due"
        traits = pipeline.screen(volume, refuse=True)
        found = pipeline.finish(pipeline.start(volume, on_progress), volume.grid.spacing, probabilities=False)
        amounts = measure_mask(scan.name, found.mask, volume, model.learnt, None).amounts
        # To miss a label that every labelled case has is a failure, however sure the model is.
        missed = {name for name, amount in zip(model.learnt.targets, amounts.values(), strict=True) if not amount}
        entropies = {**found.entropies, **dict.fromkeys(missed & self._in_every_case, 1.0)}
        draft = Draft(
            case=scan.name,
            source=source,
            scan=key,
            model=pipeline.maker,
            labels=model.learnt,
            uncertainty=round(fmean(entropies.values()), 4),
            thumbnail=thumbnail_of(volume),
            warning=pipeline.warning(traits, amounts),
            identity=identity,
        )
        if saved and not old:
            drafts.adopt(draft, found.mask)
            if drafts.corrected(scan.name, volume):
                return "corrected"
        drafts.write(draft, found.mask, volume)
        return "due"

    def _is_copy(self, scan: Scan, identity: ScanIdentity) -> bool:
        """Returns whether the scan is left out as a copy. A crop of a labelled scan may show more to label."""
        labelled, tested = self.known.copied_by(identity)
        if tested:
            warn(f"Left out, as it is a copy of the test scan {tested[0]}: {scan.name}.")
        elif twin := next((name for name in labelled if self.known.training[name].content == identity.content), None):
            say(f"Left out, as it is a copy of the labelled {twin}: {scan.name}.")
        else:
            return False
        if not self.drafts.saved(scan.name):
            self.drafts.clear(scan.name, "replaced")
        return True

    @cached_property
    def _in_every_case(self) -> set[str]:
        targets, cases = self.pipeline.model.learnt.targets, self.fingerprint.cases
        return {name for name, values in targets.items() if all(set(values) & set(case.labels) for case in cases)}

    def _ranked(self, scans: Sequence[Scan], done: Sequence[str], patient_of: dict[str, str]) -> list[Suggestion]:
        """`done` names the cases that are labelled, or whose drafts are corrected."""
        records = self.drafts.records
        drafts = [records[scan.name] for scan in scans]
        order = rank(
            [draft.uncertainty for draft in drafts],
            [draft.thumbnail for draft in drafts],
            [patient_of[scan.name] for scan in scans],
            labelled_thumbnails=[records[name].thumbnail for name in done if name in records],
            labelled_patients=[patient_of[name] for name in done],
        )
        ranked = ((scans[index].path, drafts[index], round(novelty, 4)) for index, novelty in order)
        return [
            Suggestion(draft.case, path, self.drafts.path(draft.case), draft.uncertainty, novelty, draft.warning)
            for path, draft, novelty in ranked
        ]

    def _write_tables(self, suggestions: Sequence[Suggestion]) -> None:
        rows: list[Sequence[object]] = [("rank", "case", "scan", "draft", "uncertainty", "novelty", "warning")]
        for number, row in enumerate(suggestions, 1):
            rows.append((number, row.case, str(row.scan), row.draft.name, row.uncertainty, row.novelty, row.warning))
        save_result(self.space.drafts / "ranking.csv", encode_csv(rows))
        save_result(self.space.drafts / "itksnap-labels.txt", encode_label_descriptions(self.pipeline.model.learnt))
