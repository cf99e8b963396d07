import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import autoseg
from autoseg.nnunet.export import write_folder
from autoseg.nnunet.folder import open_stages
from autoseg.runtime.devices import Runtime
from autoseg.runtime.engines import engines_for
from tests.helpers import balls, load, ok, read, refused, save
from tests.nnunet_models import PEER, configuration, in_peer, network_of, reoriented, write_checkpoint, write_model


@pytest.mark.skipif(not PEER.is_dir(), reason="nnU-Net is absent: `make peer` installs it")
def test_nnunet_runs_an_exported_folder_and_gives_our_masks(trained):
    save(Path("scan.nii.gz"), balls(77)[0])
    Path("scans").mkdir()
    nibabel.save(reoriented(nibabel.load("scan.nii.gz"), "PIL"), "scans/a_0000.nii.gz")
    assert "205 becomes 1, 850 becomes 2" in ok("export", "-w", trained, "--nnunet", "-o", "trained", "--quiet")
    ok("predict", "-w", trained, "-i", "scans", "-o", "ours")
    expected = {"trained": np.searchsorted([0, 205, 850], load("ours/a.nii.gz"))}
    regions = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "order": [1, 2]}
    plans = {"image_reader_writer": "NibabelIOWithReorient", "transpose_forward": [1, 2, 0]}
    for name, settings, options in (
        ("residual", configuration((2, 2, 2), (16, 16, 16), residual=True), regions),
        ("flat", configuration((2, 2), (32, 32), schemes=["ZScoreNormalization"]), {"mirror": (1,)}),
    ):
        (stage,) = open_stages(write_model("source", name, settings, plans=plans, **options), None)
        write_folder(Path(name), stage.model, {"0": stage.networks[0]})
        expected[name] = np.asarray(autoseg.Predictor(stage.path)(nibabel.load("scans/a_0000.nii.gz")).dataobj)
    in_peer("predict", json.dumps([[name, "scans", f"theirs-{name}", None] for name in expected]))
    for name, mask in expected.items():
        theirs = load(f"theirs-{name}/a.nii.gz")
        assert np.mean((theirs == mask)[(theirs > 0) | (mask > 0)]) > 0.95, name
    ok("predict", "-m", "trained", "-i", "scans", "-o", "again")
    assert np.mean(load("again/a.nii.gz") == load("theirs-trained/a.nii.gz")) > 0.999


def test_what_nnunet_cannot_run_is_refused_and_no_folder_is_replaced(trained, cascades):
    assert "one stage" in refused("export", "-w", cascades, "--config", "3d_candidate", "--nnunet", "-o", "out")
    save(Path("out/mine.nii.gz"), balls(0)[0])
    assert "out exists" in refused("export", "-w", trained, "--nnunet", "-o", "out")
    assert [path.name for path in Path("out").iterdir()] == ["mine.nii.gz"]


def test_batch_norm_comes_in_and_goes_out_with_the_logits_of_nnunets_network():
    settings, tile = configuration((2, 2, 2), (16, 16, 16)), torch.randn(2, 1, 16, 16, 16)
    settings["architecture"]["arch_kwargs"]["norm_op"] = "torch.nn.modules.batchnorm.BatchNorm3d"
    folder, theirs = write_model("source", "3d_fullres", settings), network_of(settings, 1, 3)
    theirs(tile + 1)  # which moves the running statistics
    write_checkpoint(folder / "fold_0/checkpoint_final.pth", theirs, "3d_fullres")
    expected, (stage,) = theirs.eval()(tile), open_stages(folder, None)
    (engine,) = engines_for(stage.networks, Runtime("cpu", "fp32", True), 10**9, int8=True)
    torch.testing.assert_close(engine(tile), expected, atol=1e-3, rtol=1e-3)
    write_folder(Path("out"), stage.model, {"0": stage.networks[0]})
    again = network_of(read("out/plans.json")["configurations"]["3d_fullres"], 1, 3)
    again.load_state_dict(torch.load("out/fold_0/checkpoint_final.pth")["network_weights"])
    torch.testing.assert_close(again.eval()(tile), expected, atol=1e-3, rtol=1e-3)
