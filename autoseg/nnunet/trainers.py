"""The trainers of nnU-Net that are known to build the network of plans.json, and to leave prediction alone."""

import re

from autoseg.core.errors import AutosegError

# The names of its variants, and of those in TotalSegmentator, MRSegmentator and MOOSE, are made of these words.
_HARMLESS = (
    r"\d+_?epochs?|\d+ep|Benchmark|noDataLoading",
    r"NoMirroring|onlyMirror01|NoDA|DA5|(DA)?Seg[Oo]rd0|ord0|noDummy2DDA|probabilisticOversampling(_\d+)?",
    r"(Vanilla)?Ada[mn](\den\d)?|CosAnneal|warmup|MOSAIC_1k_QuarterLR",
    r"(Dice)?(CE|Top[Kk]10)?Loss(LS01)?|noSmooth|SkeletonRecall|NoDeepSupervision",
)
_KNOWN = re.compile(rf"nnUNetTrainer(_?({'|'.join(_HARMLESS)})){{0,6}}")


def check_trainer(name: str, checkpoint: object) -> None:
    """Refuses any other trainer, since its code can change an activation and leave no trace in the weights."""
    if not _KNOWN.fullmatch(name):
        raise AutosegError(
            f"{checkpoint} is from the trainer {name}, which may change the network in ways that its files do not "
            "show. If it changes only the training, add --trust-trainer. Otherwise run it with nnU-Net."
        )
