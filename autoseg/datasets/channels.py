"""Channels that files name, as in BraTS: `case_t1`, `case_flair`."""

import re
import unicodedata
from collections.abc import Sequence

_ALIASES = {
    **dict.fromkeys(("t1w", "t1n"), "t1"),
    **dict.fromkeys(("t1c", "t1gd", "t1wce", "t1post"), "t1ce"),
    **dict.fromkeys(("t2f", "t2flair"), "flair"),
    "t2w": "t2",
    "mri": "mr",
    **dict.fromkeys(("pt", "suv"), "pet"),
}
SEQUENCES = ("t1", "t1ce", "t2", "flair", "adc", "dwi", "pd", "swi", "tof", "mra")
_MODALITIES = {**dict.fromkeys((*SEQUENCES, "mr"), "MR"), "ct": "CT", "cta": "CT", "pet": "PT", "us": "US"}
_MODALITIES |= {**dict.fromkeys(("dx", "cr", "xray"), "DX"), **{key: key.upper() for key in ("mg", "xa", "rf", "nm")}}
LABEL_WORDS = ("seg", "segmentation", "label", "labels", "gt", "truth", "segm", "mask")


def channel_key(name: str) -> str:
    """Returns a key that all spellings of a channel share."""
    key = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
    return _ALIASES.get(key, key)


def modality_of(channel: str) -> str | None:
    """Returns DICOM's code for the modality, if the name tells it."""
    return _MODALITIES.get(channel_key(channel))


def is_generic(channel: str) -> bool:
    """Whether a name, such as `image` or `scan_2`, says nothing of what the channel holds."""
    return bool(re.fullmatch(r"(?i)(images?|img|scan|channel|volume|input|)_?[0-9]*", channel))


def split_word(name: str) -> tuple[str, str]:
    """`case_t1` is `t1` of `case`."""
    match = re.fullmatch(r"(.+?)[_-]+([^_-]+)", name)
    return (match[1], match[2]) if match else (name, "")


def looks_like_mask(role: str) -> bool:
    """Whether a file's name says that it is a mask, such as `brainmask` or `ROI_2`, and so no channel."""
    return bool(re.search(r"mask(?!ed)|(^|[\W_])(roi|msk|seg|labels?|gt|truth)([\W_\d]|$)", role, re.IGNORECASE))


def roles_of(names: Sequence[str], folder: str) -> list[str]:
    """Returns the names of one case's files without the part that names the case."""
    prefixed = [name.casefold().startswith(folder.casefold()) for name in names]
    if 2 * sum(prefixed) > len(names):
        return [name[len(folder) :].strip("_-. ") if cut else name for name, cut in zip(names, prefixed, strict=True)]
    words = [re.split(r"[_-]", name) for name in names]
    shared = next((n for n, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1), None)
    return ["_".join(parts[min(map(len, words)) - 1 if shared is None else shared :]) for parts in words]
