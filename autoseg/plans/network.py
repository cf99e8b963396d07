"""A network's architecture and its sizes, as a plan states them."""

import math
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from autoseg.core.record import Record

NetworkName = Literal["unet", "resenc", "attention-unet", "uception", "dual-path", "triplanar"]
Norm = Literal["instance", "batch"]

Sizes = tuple[PositiveInt, ...]


class Network(Record):
    """`dual-path` and `triplanar` have a stage a layer, and no decoder. A last stride is `dual-path`'s context's."""

    name: NetworkName  # the architecture
    features_per_stage: Sizes = Field(min_length=2)  # channels, finest stage first
    kernel_sizes: tuple[Sizes, ...]  # for each stage and axis
    strides: tuple[Sizes, ...]  # by which each stage downsamples each axis
    blocks_per_stage: Sizes  # convolutions in `unet`, residual blocks in `resenc`
    decoder_convs_per_stage: Sizes  # coarsest first
    skips: Literal["concatenated", "added"] = "concatenated"  # to the upsampled features. Adding halves a convolution.
    attention_stages: int = Field(default=0, ge=0)  # of `attention-unet`: the coarsest, which have self-attention
    norm: Norm = "instance"  # with batch norm, a tile's content does not rescale its features
    dropout: float = Field(default=0.0, ge=0, lt=1)  # of `uception` and `dual-path`

    @model_validator(mode="after")
    def _check(self) -> Self:
        stages = len(self.features_per_stage)
        if {len(self.kernel_sizes), len(self.strides), len(self.blocks_per_stage)} != {stages}:
            raise ValueError(f"kernel_sizes, strides and blocks_per_stage need {stages} entries, one a stage")
        if self.name == "triplanar" and stages != 3:
            raise ValueError("triplanar needs 3 stages: two convolutions and a dense layer")
        if self.has_decoder and len(self.decoder_convs_per_stage) != stages - 1:
            raise ValueError(f"decoder_convs_per_stage needs {stages - 1} entries")
        if self.skips == "added" and not self.can_add_skips:
            raise ValueError("only unet and resenc can have added skips")
        if {len(sizes) for sizes in (*self.kernel_sizes, *self.strides)} not in ({2}, {3}):
            raise ValueError("kernel_sizes and strides must all have 2 axes, or all 3")
        if any(size % 2 == 0 for kernel in self.kernel_sizes for size in kernel):
            raise ValueError("kernel_sizes must be odd")
        if set(self.strides[0]) != {1}:
            raise ValueError("the first stage's strides must be 1")
        return self

    @property
    def has_decoder(self) -> bool:
        return self.name not in ("dual-path", "triplanar")

    @property
    def can_add_skips(self) -> bool:
        return self.name in ("unet", "resenc")

    @property
    def ndim(self) -> int:
        return len(self.strides[0])

    @property
    def total_stride(self) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(*self.strides, strict=True)))

    def decoder_inputs(self, level: int) -> int:
        """Returns the channels that the decoder's first convolution takes at that level."""
        return self.features_per_stage[level] * (1 if self.skips == "added" else 2)

    def encoder_stages(self, inputs: int) -> list[tuple[int, int, Sizes, Sizes, int]]:
        """Returns each stage's input and output channels, kernel, stride and blocks."""
        widths = self.features_per_stage
        return [*zip((inputs, *widths), widths, self.kernel_sizes, self.strides, self.blocks_per_stage, strict=False)]
