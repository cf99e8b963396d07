import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from autoseg.networks.cost import cost_of
from autoseg.networks.norm import InstanceNorm, _sample_by_sample, _spelt_out
from autoseg.networks.unet import UNet
from autoseg.nnunet.export import _concatenating, _with_aliases
from autoseg.plans.network import Network
from autoseg.runtime import machine, probe, slabs
from autoseg.runtime.devices import Runtime, has_native_bf16

MEASURE = probe.measure  # the real one: the tests' fixture replaces it later
PATCH = (8, 16, 24)
each_network = pytest.mark.parametrize(("name", "ndim"), [("unet", 2), ("unet", 3), ("resenc", 2), ("resenc", 3)])


def small(name, ndim):
    return Network(
        name=name,
        features_per_stage=(4, 8, 12, 12),
        kernel_sizes=[kernel[-ndim:] for kernel in ((1, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3))],
        strides=[stride[-ndim:] for stride in ((1, 1, 1), (1, 2, 2), (2, 2, 2), (2, 1, 2))],
        blocks_per_stage=(1, 2, 3, 2),
        decoder_convs_per_stage=(1, 2, 3),
    )


def nnunets(spec, *, deep_supervision):
    peer = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    kind = peer.PlainConvUNet if spec.name == "unet" else peer.ResidualEncoderUNet
    return kind(
        2,
        len(spec.strides),
        spec.features_per_stage,
        getattr(nn, f"Conv{spec.ndim}d"),
        spec.kernel_sizes,
        spec.strides,
        spec.blocks_per_stage,
        3,
        spec.decoder_convs_per_stage,
        conv_bias=True,
        norm_op=getattr(nn, f"InstanceNorm{spec.ndim}d"),
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=deep_supervision,
    )


@each_network
@pytest.mark.parametrize("channels_last", [False, True])
def test_nnunets_weights_load_by_name_and_give_its_outputs(name, ndim, channels_last):
    torch.manual_seed(0)
    spec = small(name, ndim)
    theirs, ours = nnunets(spec, deep_supervision=True), UNet(spec, 2, 3)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(dict(theirs.named_parameters()), strict=True)
    runtime = Runtime("cpu", "fp32", channels_last)
    runtime.place(ours)
    batch = torch.randn(2, 2, *PATCH[-ndim:])
    torch.testing.assert_close(runtime.run(ours, batch, levels=3), theirs(batch), atol=1e-3, rtol=1e-3)


@each_network
def test_the_cost_equals_nnunets_count_and_torchs(name, ndim):
    spec, patch = small(name, ndim), PATCH[-ndim:]
    cost = cost_of(spec, patch, 2, 3)
    with FlopCounterMode(display=False) as counter:
        UNet(spec, 2, 3)(torch.zeros(1, 2, *patch))
    assert cost.flops == counter.get_total_flops()
    assert cost.values == nnunets(spec, deep_supervision=False).compute_conv_feature_map_size(patch)


@pytest.mark.parametrize("shape", [(2, 8, 4, 6, 8), (1, 3, 5, 7, 3), (3, 5, 6, 7)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_channels_last_norm_has_the_gradients_of_torchs(shape, dtype, tolerance):
    torch.manual_seed(0)
    norm = InstanceNorm(shape[1])
    norm.weight.data.uniform_(-1, 2)
    x = (torch.randn(shape) * 2 + 3).to(dtype).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    direction = torch.randn(shape)

    def results(y):
        return y, *torch.autograd.grad((y * direction).sum(), (x, norm.weight, norm.bias))

    expected = results(nn.functional.instance_norm(x.float().contiguous(), weight=norm.weight, bias=norm.bias))
    for ours, theirs in zip(results(norm(x)), expected, strict=True):
        assert (ours.float() - theirs.float()).norm() < tolerance * theirs.float().norm()


def test_a_device_is_measured_once_and_only_a_quiet_measurement_is_kept(monkeypatch, tmp_path):
    device, _ = MEASURE("cpu", "this one")
    assert device.measured
    assert device.channels_last
    assert device.gflops > 0
    readings = iter(
        [(device.replace(gflops=1), False), (device.replace(gflops=2), True), (device.replace(gflops=3), True)]
    )
    monkeypatch.setattr(machine.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(probe, "measure", lambda kind, name: next(readings))
    assert [machine.describe("cpu").gflops for _ in range(3)] == [1, 2, 2]


@each_network
def test_added_skips_cost_what_is_counted_and_can_be_written_as_nnunets(name, ndim):
    torch.manual_seed(0)
    spec, tiles = small(name, ndim), torch.randn(1, 2, *PATCH[-ndim:])
    ours, theirs = UNet(added := spec.replace(skips="added"), 2, 3), nnunets(spec, deep_supervision=False)
    with FlopCounterMode(display=False) as counter:
        (logits,) = ours(tiles)
    cost, usual = (cost_of(network, PATCH[-ndim:], 2, 3).flops for network in (added, spec))
    assert counter.get_total_flops() == cost < usual
    theirs.load_state_dict(_with_aliases(_concatenating(ours)))
    torch.testing.assert_close(logits, theirs(tiles), atol=1e-3, rtol=1e-3)


def test_a_network_that_gates_its_skips_cannot_add_them():
    with pytest.raises(ValueError, match="only unet and resenc"):
        Network.model_validate(small("attention-unet", 2).model_dump() | {"skips": "added"})


@each_network
@pytest.mark.parametrize("skips", ["concatenated", "added"])
@pytest.mark.parametrize("slab_bytes", [1, 2**30])
def test_slab_by_slab_a_network_gives_what_it_gives_at_once(monkeypatch, name, ndim, skips, slab_bytes):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", slab_bytes)
    torch.manual_seed(0)
    network, tiles = UNet(small(name, ndim).replace(skips=skips), 2, 3), torch.randn(2, 2, *PATCH[-ndim:])
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    expected = network(tiles)[0].detach()
    forward = slabs.SlabUNet(network, torch.float32, slabs.Recycler())
    first, _ = forward(tiles), forward(-tiles)  # the second must not take the memory of a result that is still held
    torch.testing.assert_close(first, expected, atol=1e-3, rtol=0)
    if has_native_bf16():
        assert (slabs.SlabUNet(network, torch.bfloat16, slabs.Recycler())(tiles) - expected).abs().mean() < 0.05


@pytest.mark.parametrize(
    ("kernel", "stride", "patch"),
    [
        ((5, 5), (3, 3), (12, 9)),
        ((3, 7), (2, 4), (8, 16)),
        ((3, 5, 5), (1, 3, 2), (4, 9, 8)),
        ((3, 5, 3), (1, 2, 2), (1, 2, 8)),  # thinner than the kernel
    ],
)
@pytest.mark.parametrize("slab_bytes", [1, 2**24])
def test_slabs_upsample_with_any_kernel_and_stride(kernel, stride, patch, slab_bytes, monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", slab_bytes)
    torch.manual_seed(0)
    spec = Network(
        name="unet",
        features_per_stage=(4, 8),
        kernel_sizes=(kernel, kernel),
        strides=((1,) * len(stride), stride),
        blocks_per_stage=(1, 1),
        decoder_convs_per_stage=(1,),
    )
    network, tiles = UNet(spec, 2, 3), torch.randn(2, 2, *patch)
    network.decoder.transpconvs[0].bias.data.normal_()
    forward = slabs.SlabUNet(network, torch.float32, slabs.Recycler())
    torch.testing.assert_close(forward(tiles), network(tiles)[0].detach(), atol=1e-3, rtol=0)


def test_one_sample_has_the_same_gradient_in_either_layout():
    x, grad = torch.randn(2, 1, 8, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    x.requires_grad_()
    (expected,) = torch.autograd.grad(nn.functional.instance_norm(x), x, grad)
    (ours,) = torch.autograd.grad(InstanceNorm(8)(x), x, grad.contiguous(memory_format=torch.channels_last_3d))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", [_sample_by_sample, _spelt_out])
@pytest.mark.parametrize("shape", [(2, 4, 5, 6, 7), (3, 4, 9, 8)])
def test_a_gpus_forms_of_instance_norm_are_torchs(form, shape):
    torch.manual_seed(0)
    x, weight, bias = given = [(3 * torch.randn(size) + 1).requires_grad_() for size in (shape, 4, 4)]
    found, expected, grad = form(*given), nn.functional.instance_norm(x, weight=weight, bias=bias), torch.randn(shape)
    results = ([y, *torch.autograd.grad(y, given, grad)] for y in (found, expected))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_the_compiler_gets_a_gpus_instance_norm_spelt_out():
    calls = []

    def backend(graph, _):
        calls.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compile(InstanceNorm(4).to("meta"), backend=backend)(torch.ones(2, 4, 3, 3, device="meta"))
    assert torch.var_mean in calls
