"""The table of networks."""

from typing import get_args

import pytest

from autoseg import AutosegError
from autoseg.networks.architectures import ARCHITECTURES
from autoseg.networks.backbone import backbone
from autoseg.networks.cost import cost_of
from autoseg.planners.topology import topology_for
from autoseg.plans.network import NetworkName


def test_every_name_that_a_plan_may_hold_has_a_row():
    assert set(ARCHITECTURES) == set(get_args(NetworkName))


def test_a_network_without_a_row_is_neither_built_nor_counted():
    spec = topology_for((1, 1), (32, 32)).full_network("unet").model_copy(update={"name": "toy"})
    with pytest.raises(AutosegError, match="no network 'toy'"):
        backbone(spec, 1, 2)
    with pytest.raises(AutosegError, match="no network 'toy'"):
        cost_of(spec, (32, 32), 1, 2)
