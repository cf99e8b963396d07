"""One tile of nnU-Net's Liver network on a CPU, by each way to run it.

pip install --no-deps openvino onnxruntime onnx protobuf ml_dtypes     # without OpenVINO's telemetry package
python -m tests.benchmarks.engines [ENGINE ...]
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from autoseg.nnunet.folder import open_stages
from autoseg.runtime.devices import Runtime, has_native_bf16
from autoseg.runtime.engines import engines_for
from autoseg.runtime.slabs import Recycler, SlabUNet
from tests.benchmarks.harness import hardware
from tests.benchmarks.speed.inputs import liver_model
from tests.nnunet_models import network_of

TILE = torch.randn(1, 1, 128, 128, 128)


def stock(network, root):
    """nnU-Net's own modules with the same weights, since the compilers know their operations."""
    plans = json.loads((liver_model(root) / "plans.json").read_text())
    theirs = network_of(plans["configurations"]["base"], 1, 3)
    theirs.load_state_dict(network.state_dict(), strict=False)
    return theirs.eval().requires_grad_(False)


def exported(network, root):
    if not (path := root / "network.onnx").exists():
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [2, 3, 4]}}
        torch.onnx.export(stock(network, root), (TILE[..., :64, :64, :64],), path, **options)
    return path


def slabs(network, runtime, root):
    return SlabUNet(network, runtime.dtype, Recycler())


def exact(network, runtime, root):
    """The slabs as `--exact` runs them, by Winograd's algorithm in fp32."""
    return engines_for([network], runtime, 10**9)[0]


def int8(network, runtime, root):
    """The same in int8, where the processor gains from it."""
    return engines_for([network], runtime, 10**9, int8=True)[0]


def eager(network, runtime, root):
    runtime.place(network)
    return partial(runtime.infer, network)


def compiled(network, runtime, root):
    runtime.place(theirs := stock(network, root))
    forward = torch.compile(theirs, options={"freezing": True})
    return partial(runtime.infer, lambda tile, levels: [forward(tile)])


def openvino(network, runtime, root):
    sys.modules["openvino.tools.ovc"] = None  # the converter, whose import sends telemetry
    from openvino import Core

    model = Core().read_model(exported(network, root))
    model.reshape(list(TILE.shape))
    hint = {"INFERENCE_PRECISION_HINT": runtime.precision.replace("fp", "f")}
    request = Core().compile_model(model, "CPU", hint).create_infer_request()
    return lambda tile: torch.from_numpy(request.infer([tile.numpy()], share_outputs=True)[0])


def onnxruntime(network, runtime, root):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(exported(network, root), providers=["CPUExecutionProvider"])
    return lambda tile: torch.from_numpy(session.run(None, {"x": tile.numpy()})[0])


def main():
    print(hardware())
    engines = {engine.__name__: engine for engine in (slabs, exact, int8, openvino, compiled, eager, onnxruntime)}
    with tempfile.TemporaryDirectory() as scratch:
        network = open_stages(liver_model(root := Path(scratch)), None)[0].networks[0]
        expected = slabs(network, Runtime("cpu", "fp32", True), root)(TILE)
        for name in sys.argv[1:] or engines:
            for precision in ["fp32"] + ["bf16"] * (has_native_bf16() and name != "onnxruntime"):
                ticks = [time.perf_counter()]
                forward = engines[name](network, Runtime("cpu", precision, True), root)
                for _ in range(3):
                    logits = forward(TILE)
                    ticks.append(time.perf_counter())
                print(
                    f"{name}, {precision}: {min(ticks[2] - ticks[1], ticks[3] - ticks[2]):.2f} s; the first, with its "
                    f"preparation, {ticks[1] - ticks[0]:.1f} s; logits off by {(logits - expected).abs().mean():.1e}",
                    flush=True,
                )
                del forward, logits


if __name__ == "__main__":
    main()
