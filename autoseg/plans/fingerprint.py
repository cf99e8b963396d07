"""What the planner knows of a dataset. Axes are the canonical z, y, x."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from autoseg.core.record import Record
from autoseg.plans.labels import Labels
from autoseg.plans.organs import names_single_organ
from autoseg.plans.provenance import ScanIdentity

Shape = tuple[PositiveInt, PositiveInt, PositiveInt]
Spacing = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
_LEAST_CASES = 5  # that make a label common, where few of the cases are annotated for it


class ScanTraits(Record):
    lows: tuple[float, ...]  # each channel's second percentile
    measures: dict[str, PositiveFloat]  # by name: the spacing, and the size and brightness of what the scan shows


class CaseRecord(Record):
    files: str  # a digest of the case's files, and of what it says it was annotated for
    content: str | None  # a digest of the scan's voxels, which its copies share in any format. A blank one has none.
    traits: ScanTraits
    landmarks: str = ""  # digests of a few runs of its voxels, which a crop of it shares
    labels: str | None = None  # a digest of the labels' voxels

    @property
    def identity(self) -> ScanIdentity:
        return ScanIdentity(content=self.content, landmarks=self.landmarks)


class CaseFacts(Record):
    name: str
    patient: int  # the same for cases of one patient, and for copies of one scan
    spacing: Spacing
    shape: Shape
    shape_after_crop: Shape
    labels: tuple[int, ...]
    labelled_mm3: float = 0
    intensity: tuple[float, float] | None = None  # the first channel's mean and deviation
    volumes_mm3: dict[int, float] = Field(default={})  # by label value
    record: CaseRecord | None = None  # the first release kept none
    unknown: tuple[int, ...] = ()  # the values that the labels paint which it was not annotated for
    sparse: bool = False  # whether it is annotated on some slices only, so that its volumes are estimates

    @property
    def is_complete(self) -> bool:
        return not (self.unknown or self.sparse)


class ChannelFacts(Record):
    """Intensities over sampled foreground voxels."""

    name: str
    source: str  # where the name, which is the modality, comes from
    mean: float
    std: float
    median: float
    percentile_00_5: float
    percentile_99_5: float
    always_negative: bool  # every scan reaches well below zero
    hounsfield: bool = False  # it is CT, though its files call it something else


class LabelFacts(Record):
    """Medians over the cases that have the label."""

    value: int
    cases: int
    volume_mm3: float
    extent_mm: tuple[float, ...]
    thickness_mm: float  # the mean length of a straight line through it
    side: Literal["left", "right"] | None
    tubular: bool = False
    # These two are over all cases, and leave out stray voxels.
    one_organ: bool  # one component in every case that is annotated for it, of much the same size
    smallest_piece_mm3: float
    host: int | None = None  # the value of the organ around it, if it is a lesion in one


class Fingerprint(Record):
    format_version: Literal[1] = 1
    cases: tuple[CaseFacts, ...] = Field(min_length=1)
    channels: tuple[ChannelFacts, ...] = Field(min_length=1)
    labels: Labels
    label_facts: tuple[LabelFacts, ...]
    pictures: bool
    median_share_after_crop: float
    foreground_outside_crop: bool
    groups_file: str | None = None  # the CSV of --groups, which also tells the patients of later cases
    declared_channels: tuple[str, ...] | None = None  # by dataset.json, which --modality may have overruled

    @property
    def patients(self) -> list[tuple[str, ...]]:
        names: dict[int, list[str]] = {}
        for case in self.cases:
            names.setdefault(case.patient, []).append(case.name)
        return [tuple(patient) for patient in names.values()]

    @property
    def patient_of(self) -> dict[str, int]:
        """Each case's patient, as a number."""
        return {case.name: case.patient for case in self.cases}

    def facts_of(self, name: str) -> list[LabelFacts]:
        """Those of a label, or of the labels in a region."""
        return [facts for facts in self.label_facts if facts.value in self.labels.targets[name]]

    @property
    def common_labels(self) -> list[LabelFacts]:
        """Those that enough cases have to learn them, so that a stray speck decides nothing."""
        most = max((facts.cases for facts in self.label_facts), default=0)

        def is_common(facts: LabelFacts) -> bool:
            annotated = sum(facts.value not in case.unknown for case in self.cases)
            return facts.cases >= 0.1 * most or facts.cases >= max(0.1 * annotated, _LEAST_CASES)

        return list(filter(is_common, self.label_facts))

    @property
    def tubular(self) -> tuple[int, ...]:
        return tuple(facts.value for facts in self.common_labels if facts.tubular)

    @property
    def hosts(self) -> dict[int, int]:
        """The value of the organ around each lesion, by the lesion's."""
        lesions = (facts for facts in self.common_labels if not names_single_organ(self.labels.name_of(facts.value)))
        hosts = {facts.value: facts.host for facts in lesions if facts.host and not facts.tubular}
        return {lesion: host for lesion, host in hosts.items() if host in self.labels.values and host not in hosts}

    @property
    def thinnest(self) -> LabelFacts | None:
        return min(self.common_labels, key=lambda facts: facts.thickness_mm, default=None)
