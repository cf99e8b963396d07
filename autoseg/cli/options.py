"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Workspace = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="The workspace. Default: the only one under runs/.")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or mps.")]
Config = Annotated[str | None, Option(metavar="NAME", help="A configuration of the plan. Default: the plan's own.")]
Time = Annotated[str | None, Option(metavar="T", help="The wall clock of one fold's training: 90s, 10m or 6h.")]
NewWorkspace = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="The workspace. Default: runs/<dataset name>.")
]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="The GPU memory to plan for, such as 24GB.")]
Preset = Annotated[str, Option(metavar="NAME", help="auto, nnunet, resenc-m, resenc-l or resenc-xl.")]
Network = Annotated[
    str | None, Option(metavar="NAME", help="unet, resenc, attention-unet, uception, dual-path or triplanar.")
]
Mask = Annotated[str | None, Option(metavar="PART", help="brain or body: blank what lies outside it.")]
Slabs = Annotated[bool, Option("--slab-correction", help="Even out the slices where MR slabs meet.")]
Groups = Annotated[Path | None, Option(metavar="CSV", help="Rows of case and patient, kept in one fold.")]
Modality = Annotated[str | None, Option(metavar="NAME", help="CT, MR, ...: one name, or one a channel.")]
Init = Annotated[Path | None, Option(metavar="MODEL", help="Fine-tune an exported model, a workspace's or nnU-Net's.")]
Names = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="Take names, regions and the ignore label from here.")
]
DatasetJson = Annotated[Path | None, Option(metavar="FILE", help="Or from this dataset.json.")]
Trained = Annotated[str | None, Option(metavar="NAME", help="A trained configuration. Default: what `select` chose.")]
Ensembled = Annotated[
    str | None, Option(metavar="N,...", help="The folds to ensemble. Default: all that are finished.")
]
