"""`autoseg models`."""

from autoseg.core.errors import unknown
from autoseg.core.progress import say
from autoseg.nnunet.public import MODELS, find_public
from autoseg.nnunet.weights import installed, obtain


def models(name: str | None = None, *, download: bool = False) -> dict[str, bool]:
    """Prints the public models, or one with its labels, and returns by name whether their weights are on this machine.

    `download` fetches the weights of the one that is named, and those that `labels=` needs.
    """
    chosen = None if name is None else find_public(name)
    if (name is not None or download) and not chosen:
        raise unknown("public model", name or "", MODELS)
    if chosen and download:
        for model in filter(None, (chosen, chosen.locator)):
            for part in model.parts:
                obtain(model, part)
    present = {}
    for key, model in MODELS.items():
        if chosen in (None, model):
            present[key] = all(installed(model, part) for part in model.parts)
            state = "installed" if present[key] else "to download"
            print(f"{key:26}{model.modality:10}{model.summary:28}{model.family.licence:12}{state}")
    if chosen:
        print(f"Cite {chosen.citation}.")
        for value, label in enumerate((label for part in chosen.parts for label in part.labels), 1):
            print(f"{value:4} {label}")
    say(f"Next: autoseg predict -m {name or 'NAME'} -i SCANS -o MASKS")
    return present
