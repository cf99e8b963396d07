"""The tensors among a dataclass's fields, as `Crops` and `Batch` have them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def tensors_of(holder: object) -> dict[str, Tensor]:
    return {name: part for name, part in vars(holder).items() if isinstance(part, Tensor)}


def with_each_tensor(holder: T, change: Callable[[Tensor], Tensor]) -> T:
    original: Any = holder
    return replace(original, **{name: change(part) for name, part in tensors_of(holder).items()})
