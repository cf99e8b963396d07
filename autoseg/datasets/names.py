"""Which label a named segment or structure is."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache

from autoseg.io.segments import is_unnamed, number_in
from autoseg.plans.labels import Labels

_SIDES = {"l": "left", "lt": "left", "r": "right", "rt": "right"}
Naming = tuple[str, int]  # a segment's name, and its number in its file


@cache
def _key(name: str) -> tuple[str, ...]:
    """`Kidney_L`, `left kidney` and `KidneyLeft` are one name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[LR]\b)", " ", unicodedata.normalize("NFKC", name))
    words = re.findall(r"[^\W_]+|\+|(?<=\s)-(?=\s)", spaced.casefold())
    sides = [_SIDES.get(word, word) for word in words if word in (*_SIDES, "left", "right")]
    return "".join(word for word in words if word not in (*_SIDES, "left", "right")), *sides


def _keys(names: Sequence[str]) -> list[list[tuple[str, ...]]]:
    """For each name of one case: its own key, and then that without the number that an export gives to a copy.

    `liver_1` and `Liver (2)` are such copies, unless the case has a `liver` too.
    """
    present = set(map(_key, names))
    bare = (_key(re.sub(r"[ _-]+\(?[1-9]\)?$", "", name)) for name in names)
    return [
        [_key(name)] if key in present or is_unnamed(name) else [_key(name), key]
        for name, key in zip(names, bare, strict=True)
    ]


def values_of(names: Sequence[str], labels: Labels, numbers: Sequence[int] = ()) -> list[int | None]:
    """Returns the value that each segment of one case paints, or None where it is not among the labels.

    One that has a tool's default name, which is no label's, paints its number: that in `numbers`, or in its name.
    """
    values = {_key(target): value for target, value in labels.painted.items()}
    values |= {_key("ignore"): labels.ignore} if labels.ignore else {}
    found = (next((values[key] for key in keys if key in values), None) for keys in _keys(names))
    stated = zip(names, numbers or map(number_in, names), strict=True)
    unnamed = (number if is_unnamed(name) and number in labels.values else None for name, number in stated)
    return [value or number for value, number in zip(found, unnamed, strict=True)]


def targets_of(cases: Collection[Sequence[Naming]]) -> dict[str, tuple[int, ...]]:
    """Returns a label for each name, in its commonest spelling. Numbers are kept if all files agree on them."""
    keyed = [pair for case in cases for pair in zip(case, _keys([name for name, _ in case]), strict=True)]
    known, apart = {keys[0] for _, keys in keyed}, {keys[0] for _, keys in keyed if not keys[1:]}
    spellings, numbers = defaultdict[tuple[str, ...], Counter[str]](Counter), defaultdict(set)
    for (name, number), keys in keyed:
        key = keys[-1] if keys[-1] in known and keys[0] not in apart else keys[0]
        spellings[key][name] += keys[0] == key
        numbers[key].add(number)
    used = [number for found in numbers.values() for number in found]
    kept = len(set(used)) == len(used) == len(numbers) and 0 < min(used, default=0) <= max(used) < 2**16
    return {
        max(sorted(spellings[key]), key=spellings[key].__getitem__): (min(numbers[key]) if kept else value,)
        for value, key in enumerate(sorted(spellings), 1)
    }


def describe_mapping(cases: Collection[Sequence[Naming]], labels: Labels) -> list[str]:
    """A line for each label, and one for the names that are none."""
    names = defaultdict[int | None, set[str]](set)
    for namings in cases:
        spelt = [name for name, _ in namings]
        for name, value in zip(spelt, values_of(spelt, labels, [number for _, number in namings]), strict=True):
            names[value].add(name)
    lines = [f"{target} = {n}: {', '.join(sorted(names[n])) or 'no name'}" for target, n in labels.painted.items()]
    left_out = f"left out, as they are not in dataset.json: {', '.join(sorted(names[None]))}"
    return [*lines, left_out] if names[None] else lines
