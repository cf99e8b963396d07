import numpy as np
import pytest
import torch
from torch.nn import functional

from autoseg.networks.unet import UNet
from autoseg.runtime import engines, int8
from autoseg.runtime.convolutions import Convolution, channels_last
from autoseg.runtime.devices import Runtime
from autoseg.runtime.int8 import Int8Convolution
from autoseg.runtime.winograd import WinogradConvolution

RUNTIME = Runtime("cpu", "fp32", True)


@pytest.fixture(autouse=True)
def fresh_checks(monkeypatch):
    """Weights of 7 bits cannot overflow, so the real operator is tested on a processor without VNNI too."""
    monkeypatch.setattr(int8, "_WEIGHT_LEVELS", 63)
    engines._works.cache_clear()
    yield
    engines._works.cache_clear()


@pytest.mark.parametrize(
    ("kind", "kernel", "stride", "tolerance"),
    [
        (WinogradConvolution, (3, 3, 3), (1, 1, 1), 1e-4),
        (Int8Convolution, (3, 3, 3), (1, 1, 1), 0.02),
        (Int8Convolution, (3, 3, 3), (2, 2, 2), 0.02),
        (Int8Convolution, (1, 3, 3), (1, 2, 2), 0.02),
        (Int8Convolution, (3, 3), (2, 1), 0.02),
    ],
)
@pytest.mark.parametrize("rows", [slice(0, 11), slice(0, 8), slice(3, 9), slice(8, 11)])
def test_each_convolution_gives_torchs_rows(kind, kernel, stride, tolerance, rows):
    torch.manual_seed(0)
    x = functional.leaky_relu(torch.randn(2, 32, *np.multiply((11, 5, 6)[: len(stride)], stride)), 0.2)
    x[1] *= 100
    weight = torch.randn(40, 32, *kernel) * torch.logspace(-2, 1, 40).view(-1, 1, *[1] * len(kernel))
    expected = getattr(functional, f"conv{len(kernel)}d")(x, weight, None, stride, [k // 2 for k in kernel])[:, :, rows]
    result = kind(weight, stride, torch.float32)(channels_last(x, torch.float32), rows)
    assert ((result - expected).flatten(2).std(2) / expected.flatten(2).std(2)).max() < 2 * tolerance
    assert ((result - expected).flatten(2).mean(2).abs() / expected.flatten(2).std(2)).max() < 2 * tolerance


def test_int8_does_not_hide_what_is_not_finite():
    x = channels_last(torch.ones(1, 32, 4, 4, 4), torch.float32)
    x[0, 0, 0, 0, 0] = torch.nan
    assert not Int8Convolution(torch.ones(8, 32, 3, 3, 3), (1, 1, 1), torch.float32)(x, slice(0, 4)).isfinite().all()


def error_of_the_chosen_engine(**options):
    torch.manual_seed(1)
    network, tile = UNet(engines._PROBE, 2, 3), torch.randn(1, 2, 16, 8, 8)
    state = torch.get_rng_state()
    forward = engines.engines_for([network], RUNTIME, 10**9, **options)[0]
    assert torch.equal(state, torch.get_rng_state())  # training goes on as it would have
    expected = network(tile)[0].detach()
    return float((forward(tile) - expected).std() / expected.std())


def test_int8_runs_only_where_it_is_allowed_and_pays(monkeypatch):
    monkeypatch.setattr(engines, "int8_pays", lambda dtype: True)
    assert 1e-3 < error_of_the_chosen_engine(int8=True) < 0.1
    assert error_of_the_chosen_engine() < 1e-3
    monkeypatch.setattr(engines, "int8_pays", lambda dtype: False)
    assert error_of_the_chosen_engine(int8=True) < 1e-3


def test_sums_that_overflow_rule_int8_out(monkeypatch):
    right = Int8Convolution.__call__
    monkeypatch.setattr(Int8Convolution, "__call__", lambda *arguments: right(*arguments) * 32767 / (2 * 253 * 127))
    assert not engines.int8_pays.__wrapped__(torch.float32)


@pytest.mark.parametrize("fault", [lambda y: y.flip(3), lambda y: y.no_such_operator()])
@pytest.mark.parametrize("broken", [[Int8Convolution], [Int8Convolution, WinogradConvolution, Convolution]])
def test_an_engine_that_fails_its_check_gives_way(monkeypatch, broken, fault):
    monkeypatch.setattr(engines, "int8_pays", lambda dtype: True)
    for kind in broken:
        monkeypatch.setattr(kind, "__call__", lambda *arguments, right=kind.__call__: fault(right(*arguments)))
    assert error_of_the_chosen_engine(int8=True) < 1e-3
