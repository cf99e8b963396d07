"""Whether a scan, and the mask that it gets, are like those that a model was trained on."""

from collections.abc import Iterable, Mapping, Sequence

from autoseg.core.errors import AutosegError
from autoseg.core.volume import Volume
from autoseg.datasets.channels import modality_of
from autoseg.datasets.hounsfield import lacks_intercept
from autoseg.plans.fingerprint import ScanTraits
from autoseg.plans.preparation import FAT_HU, Preparation
from autoseg.plans.provenance import Envelope, Range

_AIR_HU, _PADDING_HU = -500, -3100  # a CT's darkest values lie between these, if it shows any air
_WINDOW_HU = -20  # a CT that was clipped to a window of soft tissue still reaches below this
_SHIFTED_HU = 500  # a model whose foreground is brighter may itself have been trained on such offset scans
_RINGING = 0.05  # of an MR's brightest value: interpolation leaves it less far below zero
_INSIST = "or insist with --skip-intensity-check"
# The least factor by which a measure must lie below, or above, those of all training cases. None: it does no harm.
_FACTORS = {
    "width": (1.3, 1.5),
    "depth": (1.4, 1.5),
    "length": (2.0, 2.5),
    "brightness": (1.6, 1.6),
    "finest spacing": (None, 2.0),
    "coarsest spacing": (None, 2.0),
}
_ORGAN_FACTOR, _LESION_FACTOR = 2.5, 10.0  # likewise, for a volume
_ORGAN_RANGE = 15  # an organ is in every case, and its volume varies by less than this factor


def check_modality(scan: Volume, traits: ScanTraits, preparation: Preparation, envelope: Envelope | None) -> None:
    """Refuses another modality than the model's, which it would turn into a plausible but wrong mask."""
    for number, (channel, values) in enumerate(zip(preparation.channels, scan.data, strict=True)):
        modality, low = modality_of(channel.name), traits.lows[number]
        known = envelope.lows[number] if envelope else None
        if channel.normalisation == "ct" or modality == "CT":
            floor = FAT_HU if channel.expects_negatives else _WINDOW_HU / 2 if known and known[1] < _WINDOW_HU else None
            if floor is not None and floor <= values.min() < values.max():
                raise AutosegError(
                    f"{scan.path} has intensities from {values.min():g} to {values.max():g}, but the model was "
                    "trained on CT in Hounsfield units, which go well below zero. Give the original CT, not an MR "
                    f"or a windowed copy, {_INSIST}."
                )
            if channel.ct and channel.ct.mean < _SHIFTED_HU and lacks_intercept(values):
                raise AutosegError(
                    f"{scan.path} is offset by about 1000: it lacks its rescale intercept, and so is not in Hounsfield "
                    f"units. Convert it from its DICOM again, {_INSIST}."
                )
            continue
        never_negative = known[0] > _WINDOW_HU / 2 if known else modality is not None
        if never_negative and _PADDING_HU < low < _WINDOW_HU and low < max(_AIR_HU, -_RINGING * float(values.max())):
            raise AutosegError(
                f"{scan.path} looks like a CT, with intensities down to {low:g}, but the model was trained on "
                f"{channel.name}, which has none so far below zero. Give a scan of that kind, {_INSIST}."
            )


def joined(envelopes: Sequence[Envelope]) -> Envelope | None:
    """Returns the envelope of an ensemble, from those of its folds."""
    if not envelopes:
        return None

    def by_name(tables: Sequence[Mapping[str, Range]]) -> dict[str, Range]:
        return {name: _span(rows[name] for rows in tables if name in rows) for table in tables for name in table}

    return Envelope(
        patients=max(envelope.patients for envelope in envelopes),
        lows=tuple(map(_span, zip(*(envelope.lows for envelope in envelopes), strict=True))),
        measures=by_name([envelope.measures for envelope in envelopes]),
        volumes_mm3=by_name([envelope.volumes_mm3 for envelope in envelopes]),
    )


def _span(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _margin(known: Range, least: float, patients: int) -> float:
    """Returns the factor beyond a range that is far outside it. It grows with the range, and with fewer patients."""
    spread = known[1] / known[0] if known[0] else 10.0
    return max(least ** (1 + 1.5 / patients), spread ** (0.25 + 3 / patients))


def doubts(envelope: Envelope, traits: ScanTraits, volumes_mm3: Mapping[str, float], *, picture: bool) -> list[str]:
    """Returns each way in which a scan or its mask lies far outside what the model knows."""
    if not traits.measures.get("brightness"):
        return ["the scan is blank"]
    found = []
    for name, (below, above) in _FACTORS.items():
        if (value := traits.measures.get(name)) and (known := envelope.measures.get(name)):
            low = known[0] / _margin(known, below, envelope.patients) if below else 0
            if not low <= value <= known[1] * _margin(known, above, envelope.patients):
                unit = "" if name == "brightness" else " pixels" if picture else " mm"
                found.append(f"its {name} is {_against(value, known, unit)}")
    return found + _odd_volumes(envelope, volumes_mm3, *((" pixels", 1) if picture else (" ml", 1000)))


def _odd_volumes(envelope: Envelope, volumes_mm3: Mapping[str, float], unit: str, per_unit: float) -> list[str]:
    """Judges the labels together, as a patient may lack one organ, or have one enlarged, or have a large lesion."""
    ranges, patients = envelope.volumes_mm3, envelope.patients

    def text(what: str, value: float, known: Range) -> str:
        return f"{what} {_against(value / per_unit, (known[0] / per_unit, known[1] / per_unit), unit)}"

    organs = {name: known for name, known in ranges.items() if known[0] * _ORGAN_RANGE > known[1]}
    odd = []
    for name, known in organs.items():
        margin = _margin(known, _ORGAN_FACTOR, patients)
        if not known[0] / margin <= volumes_mm3[name] <= known[1] * margin:
            odd.append(text(f"'{name}' has", volumes_mm3[name], known))
    if 2 * len(odd) > len(organs):
        return odd
    total = sum(volume for name, volume in volumes_mm3.items() if name in ranges)
    known = sum(r[0] for r in ranges.values()), sum(r[1] for r in ranges.values())
    most = known[1] * _margin(known, _ORGAN_FACTOR if organs else _LESION_FACTOR, patients)
    return [text("its labels have", total, known)] if total > most else []


def _against(value: float, known: Range, unit: str) -> str:
    shown, low, high = (f"{number:,.0f}" if number >= 100 else f"{number:.3g}" for number in (value, *known))
    return f"{shown}{unit} (in training: {low} to {high})"
