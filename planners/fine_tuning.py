"""Plans for fine-tuning: around a network whose shape is given."""

import numpy as np

from autoseg.plans.configuration import Configuration
from autoseg.plans.plan import Init

_RATES = {"muon": 0.3, "sgd": 0.1}  # of the rate from scratch, which would wash out what was learnt
_NEAR = 2.0


def spacing_of(init: Init | None, planned: np.ndarray, native: np.ndarray) -> np.ndarray:
    """Returns the model's spacing, whose scale its features have, unless the data and time ask for quite another."""
    if init is None or np.abs(np.log(np.array(init.spacing) / planned)).max() > np.log(_NEAR):
        return planned
    return np.maximum(init.spacing, native)


def around(init: Init | None, configuration: Configuration) -> Configuration:
    """Returns the configuration with the model's network, and the nearest patch that it takes."""
    if init is None:
        return configuration
    stride, recipe = np.array(init.network.total_stride), configuration.recipe
    counts = np.maximum(np.round(configuration.patch_size / stride), 1).astype(int)
    counts[-2:] = np.maximum(counts[-2:], 2)
    return configuration.replace(
        network=init.network,
        patch_size=tuple((counts * stride).tolist()),
        recipe=recipe.replace(
            learning_rate=round(recipe.learning_rate * _RATES[recipe.optimiser], 8),
            warmup_steps=max(recipe.warmup_steps, 20),
            supervised_levels=min(recipe.supervised_levels, len(init.network.strides) - 1),
        ),
    )
