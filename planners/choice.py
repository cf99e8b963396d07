"""What a planner is asked for, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import LabelFacts
from autoseg.plans.network import Norm


@dataclass(frozen=True)
class Choice:
    configuration: Configuration
    reasons: dict[str, str]  # by topic


@dataclass(frozen=True, kw_only=True)
class Role:
    """What a stage is for. The defaults are those of a stage that works alone."""

    label: LabelFacts | None  # the one that the spacing must resolve
    voxels_across: float = 12  # with this many it is resolved well
    least_across: float = 3  # the view gives way altogether before it has fewer
    native: bool = False  # it keeps the scans' spacing, as tubular labels and specks need
    searched: float = 1  # the share of the scan in which a patch must find its way
    ample_cover: float = 0.25  # the share of that which is all that a patch needs to see
    finest_mm: float = 0
    ample_side: float = math.inf  # voxels. A patch with more may be finer than `finest_mm` in proportion.
    batch: int | None = None  # the least, in place of the planner's
    norm: Norm = "instance"
    overlap: float = 0.5  # of its tiles
    most_stages: int = 99
    views: int = 1  # that take turns in the steps
    networks: int = 1  # how many run in a step
    finish: Callable[[Configuration], Configuration] = lambda configuration: configuration  # adds the handover


LOWRES, CASCADE, CANDIDATE, REFINE, RSTN = "3d_lowres", "3d_cascade_fullres", "3d_candidate", "3d_refine", "rstn"
