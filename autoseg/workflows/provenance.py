"""Recording what a fold is trained on."""

from collections import Counter
from collections.abc import Iterable, Sequence

from autoseg.core.files import digest
from autoseg.evaluation.overlap import Evaluation
from autoseg.plans.fingerprint import CaseFacts
from autoseg.plans.model import TrainingSpec
from autoseg.plans.provenance import Envelope, History, Provenance, Range, Seen


def seen_of(cases: Sequence[CaseFacts], model: TrainingSpec) -> Seen:
    """Leaves out the landmarks that several patients share, such as those of a caption or a ruler."""
    contents = (case.record.content for case in cases if case.record)
    held = {(mark, case.patient) for case in cases if case.record for mark in case.record.landmarks.split()}
    landmarks = (mark for mark, patients in Counter(mark for mark, _ in held).items() if patients == 1)
    return Seen.of(filter(None, contents), landmarks, salt=digest("salt", model))


def provenance_of(model: TrainingSpec, cases: Sequence[CaseFacts], start: History) -> Provenance:
    """Returns the provenance of a model that trains on those cases, from weights with that history."""
    records = [case.record for case in cases if case.record]
    seen = seen_of(cases, model)
    history = History(trainings=(*start.trainings, seen), complete=start.complete and len(records) == len(cases))
    if not (traits := [record.traits for record in records if record.content]):
        return Provenance(history=history)
    channels, names = range(len(model.preparation.channels)), sorted({n for scan in traits for n in scan.measures})
    volumes = {name: _volumes(cases, model, name).values() for name in model.learnt.targets}
    envelope = Envelope(
        patients=len({case.patient for case in cases}),
        lows=tuple(_range(scan.lows[channel % len(scan.lows)] for scan in traits) for channel in channels),
        measures={name: _range(scan.measures[name] for scan in traits if name in scan.measures) for name in names},
        volumes_mm3={name: _range(found) for name, found in volumes.items() if found},
    )
    return Provenance(history=history, envelope=envelope)


def with_validation(
    provenance: Provenance, model: TrainingSpec, cases: Sequence[CaseFacts], evaluation: Evaluation
) -> Provenance:
    """Widens the volumes to those of the validation masks: what a model does on its own kind of scan is not odd."""
    if not provenance.envelope:
        return provenance
    targets, volumes = evaluation.targets, {}
    for name, known in provenance.envelope.volumes_mm3.items():
        rows = [(volume, targets[case][name]) for case, volume in _volumes(cases, model, name).items()]
        predicted = [true * (row["recall"] or 0) / (row["precision"] or 1) for true, row in rows]
        volumes[name] = _range([*known, *predicted])
    return provenance.replace(envelope=provenance.envelope.replace(volumes_mm3=volumes))


def _volumes(cases: Sequence[CaseFacts], model: TrainingSpec, name: str) -> dict[str, float]:
    """Returns the volume of a label or region in each case that is annotated for all of it."""
    values, painted = model.labels.targets[name], model.labels.painted[name]
    whole = (case for case in cases if not case.sparse and painted not in case.unknown)
    return {case.name: sum(case.volumes_mm3.get(value, 0) for value in values) for case in whole}


def _range(values: Iterable[float]) -> Range:
    rounded = [float(f"{value:.3g}") for value in values]
    return min(rounded), max(rounded)
