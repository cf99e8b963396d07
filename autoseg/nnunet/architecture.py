"""The network that a configuration of nnU-Net's plans describes, in today's form or in that before its 2.3."""

from typing import Any

from pydantic import BaseModel, PositiveInt

from autoseg.plans.network import NetworkName

_CLASSES: dict[str, NetworkName] = {"PlainConvUNet": "unet", "ResidualEncoderUNet": "resenc"}
_PACKAGE = "dynamic_network_architectures."
# Dropout does nothing in prediction, and the weights show whether there are biases.
_IGNORED = ("conv_op", "conv_bias", "dropout_op", "dropout_op_kwargs", "deep_supervision")


class UnsupportedError(Exception):
    """Its message names what the plans ask for."""


class _Arguments(BaseModel, extra="allow"):
    n_stages: PositiveInt
    features_per_stage: int | list[int]
    kernel_sizes: int | list[int | list[int]]
    strides: int | list[int | list[int]]
    n_conv_per_stage: int | list[int] | None = None
    n_blocks_per_stage: int | list[int] | None = None
    n_conv_per_stage_decoder: int | list[int]
    norm_op: str | None = None
    norm_op_kwargs: dict[str, Any] | None = None
    nonlin: str | None = None
    nonlin_kwargs: dict[str, Any] | None = None


class Architecture(BaseModel):
    network_class_name: str
    arch_kwargs: dict[str, Any]

    def network(self, ndim: int) -> dict[str, Any]:
        """Returns the fields of a `Network`."""
        module, _, name = self.network_class_name.rpartition(".")
        if name not in _CLASSES or not module.startswith(_PACKAGE):
            raise UnsupportedError(f"the network {self.network_class_name}")
        given = _Arguments.model_validate(self.arch_kwargs)
        if extra := [key for key, value in (given.model_extra or {}).items() if value and key not in _IGNORED]:
            raise UnsupportedError(f"the network option {extra[0]}")
        norm, activation = given.norm_op_kwargs or {}, given.nonlin_kwargs or {}
        kinds = {f"InstanceNorm{ndim}d": "instance", f"BatchNorm{ndim}d": "batch"}
        if not (kind := kinds.get(f"{given.norm_op}".rpartition(".")[2])) or norm.get("eps", 1e-5) != 1e-5:
            raise UnsupportedError(f"the normalisation {given.norm_op} with {norm}")
        if not f"{given.nonlin}".endswith(".LeakyReLU") or activation.get("negative_slope", 0.01) != 0.01:
            raise UnsupportedError(f"the activation {given.nonlin} with {activation}")
        stages = given.n_stages
        return {
            "name": _CLASSES[name],
            "norm": kind,
            "features_per_stage": _as_list(given.features_per_stage, stages),
            "kernel_sizes": [_as_list(sizes, ndim) for sizes in _as_list(given.kernel_sizes, stages)],
            "strides": [_as_list(sizes, ndim) for sizes in _as_list(given.strides, stages)],
            "blocks_per_stage": _as_list(given.n_blocks_per_stage or given.n_conv_per_stage, stages),
            "decoder_convs_per_stage": _as_list(given.n_conv_per_stage_decoder, stages - 1),
        }


class OlderArchitecture(BaseModel):
    UNet_class_name: str
    UNet_base_num_features: int
    unet_max_num_features: int
    n_conv_per_stage_encoder: list[int]
    n_conv_per_stage_decoder: list[int]
    pool_op_kernel_sizes: list[list[int]]
    conv_kernel_sizes: list[list[int]]

    def network(self, ndim: int) -> dict[str, Any]:
        if self.UNet_class_name not in _CLASSES:
            raise UnsupportedError(f"the network {self.UNet_class_name}")
        widths = (self.UNet_base_num_features << level for level in range(len(self.conv_kernel_sizes)))
        return {
            "name": _CLASSES[self.UNet_class_name],
            "features_per_stage": [min(width, self.unet_max_num_features) for width in widths],
            "kernel_sizes": self.conv_kernel_sizes,
            "strides": self.pool_op_kernel_sizes,
            "blocks_per_stage": self.n_conv_per_stage_encoder,
            "decoder_convs_per_stage": self.n_conv_per_stage_decoder,
        }


def _as_list(value: Any, count: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * count
