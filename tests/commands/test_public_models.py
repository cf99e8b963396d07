"""With stand-in weights, and a server of the test's own on loopback."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage

import autoseg
from autoseg.inference import parts
from autoseg.nnunet.public import MODELS
from autoseg.runtime.devices import Runtime
from tests.dicom_files import AFFINE, read_seg, write_series
from tests.helpers import balls, load, ok, plain_dataset, read, refused, save, write
from tests.nnunet_models import configuration, reoriented, write_model, write_public

SCAN = "-i", "ct.nii.gz", "-o", "masks"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Nothing is installed, and every download goes here."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, start := int((self.headers["Range"] or "bytes=0-")[6:-1])))
            if (content := server.files.get(self.path)) is None:
                return self.send_error(404)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(content) - start)
            self.end_headers()
            self.wfile.write(content[start : server.cut])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cut = {}, [], None
        for name in ("TOTALSEG_WEIGHTS_PATH", "TOTALSEG_HOME_DIR", "MRSEG_WEIGHTS_PATH"):
            monkeypatch.delenv(name, raising=False)
        for name, value in (("HOME", tmp_path), ("XDG_DATA_HOME", tmp_path / "data"), ("no_proxy", "*")):
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("AUTOSEG_MIRROR", f"http://127.0.0.1:{server.server_port}")
        save(Path("ct.nii.gz"), balls(0, shape=(21, 19, 14))[0].astype(np.int16), np.diag([1.1, 1.2, 2.5, 1]))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def install(name):
    return write_public(Path(".totalsegmentator/nnunet/results"), MODELS[name])


def test_the_labels_have_totalsegmentators_values():
    lines = [line.split() for line in ok("models", "totalsegmentator").splitlines()]
    for value, name in {3: "kidney_left", 27: "vertebrae_L5", 52: "aorta", 91: "skull", 104: "rib_right_1"}.items():
        assert [str(value), name] in lines
    assert ["117", "costal_cartilages"] in lines
    assert "  50 brain" in ok("models", "totalsegmentator_mr")
    assert "Did you mean 'totalsegmentator'" in refused("predict", "-m", "totalsegmenter", *SCAN)


def test_the_parts_are_merged_on_the_wrappers_grid_whatever_the_orientation(server):
    folders = install("totalsegmentator")
    assert autoseg.models("totalsegmentator") == {"totalsegmentator": True}
    assert "Apache-2.0" in ok("predict", "-m", "totalsegmentator", *SCAN)
    scan = nibabel.load("ct.nii.gz")
    small = ndimage.zoom(scan.get_fdata(), np.divide(scan.header.get_zooms(), 1.5), order=1, mode="nearest")
    merged = np.zeros(small.shape, int)
    for folder, offset in zip(folders, (0, 24, 50, 68, 91), strict=True):
        mask = autoseg.Predictor(folder, tta=False)(small.astype(np.int32), affine=np.diag([1.5, 1.5, 1.5, 1]))
        merged[mask > 0] = mask[mask > 0] + offset
    expected = ndimage.zoom(merged, np.divide(scan.shape, small.shape), order=0, mode="nearest")
    assert len(np.unique(np.searchsorted((24, 50, 68, 91), expected))) == 5
    assert np.mean(load("masks/ct.nii.gz") == expected) > 0.995
    predictor = autoseg.Predictor("totalsegmentator")
    for code in ("LPS", "PIR"):
        result = predictor.segment(reoriented(scan, code), probabilities=True)
        assert np.array_equal(reoriented(result.mask, "RAS").dataobj, load("masks/ct.nii.gz"))
        chosen = np.take_along_axis(result.probabilities, np.asarray(result.mask.dataobj)[None], 0)[0]
        assert chosen[np.asarray(result.mask.dataobj) > 0].min() > 1 / 27
    assert not server.requests


@pytest.mark.parametrize(("threshold", "note"), [(0, ""), (1.5, "reaches beyond"), (9, "did not find")])
def test_labels_runs_only_their_part_and_region(server, monkeypatch, threshold, note):
    """The networks are replaced by a threshold: the liver is what is bright. The coarse one's may be too high."""
    for folder in install("totalsegmentator")[1:]:
        shutil.rmtree(folder.parent)
    install("totalsegmentator-fastest")
    image, tiles = np.full((24, 24, 200), -100, np.int16), []
    image[4:20, 4:20, 40:90] = 200
    image[4:20, 4:20, 40:50] = 300
    save(Path("ct.nii.gz"), image, np.diag([1.5, 1.5, 1.5, 1]))

    def infer(self, network, batch):
        logits = torch.full((len(batch), network.decoder.seg_layers[-1].out_channels, *batch.shape[2:]), -20.0)
        logits[:, 0], logits[:, 5] = 0, 20 * batch[:, 0]
        if logits.shape[1] < 100:
            tiles.append(len(batch))
        else:
            logits[:, 5] -= 20 * threshold
        return logits

    monkeypatch.setattr(Runtime, "infer", infer)
    monkeypatch.setattr(parts, "_MARGIN_MM", 8)
    assert note in ok("predict", "-m", "totalsegmentator", *SCAN, "--labels", "Liver")
    assert np.array_equal(load("masks/ct.nii.gz"), np.where(image > 0, 5, 0))
    assert sum(tiles) >= 11 if note else sum(tiles) < 5  # the whole scan has 11
    assert "Did you mean 'spleen'" in refused("predict", "-m", "totalsegmentator", *SCAN, "--labels", "splen")
    assert not server.requests


@pytest.mark.parametrize(("name", "code"), [("mrsegmentator", "LPS"), ("moose-organs", "RAS")])
def test_a_download_shows_the_licence_resumes_and_happens_once(server, name, code):
    (part,) = MODELS[name].parts
    folder = write_model(Path("served", part.folder), "3d_fullres", configuration((2, 2, 2), (12, 16, 16)))
    content = Path(shutil.make_archive("weights", "zip", "served" if part.folder else folder)).read_bytes()
    assert "404" in refused("predict", "-m", name, *SCAN)
    server.files[f"/{part.address}"] = b"<html>Sign in</html>"
    assert "no whole zip" in refused("predict", "-m", name, *SCAN)
    server.files[f"/{part.address}"], server.cut = content, 2000
    assert "The same command resumes" in refused("models", name, "--download")
    assert not autoseg.models()[name]
    server.cut = None
    assert f"licence is {MODELS[name].family.licence}" in ok("predict", "-m", name, *SCAN, "--quiet")
    assert "kept 1" in ok("predict", "-m", name, *SCAN)
    assert [start for _, start in server.requests] == [0, 0, 0, 2000]
    as_trained = autoseg.Predictor(folder)(reoriented(nibabel.load("ct.nii.gz"), code))
    assert np.array_equal(reoriented(as_trained, "RAS").dataobj, mask := load("masks/ct.nii.gz"))
    ok("predict", "-m", name, "-i", "ct.nii.gz", "-o", "core", "--labels", "core")
    assert np.array_equal(load("core/ct.nii.gz"), np.where(mask == 2, 2, 0))


@pytest.mark.parametrize("family", ["totalsegmentator", "mrsegmentator", "moose"])
def test_a_familys_folder_is_known_by_its_files(family):
    folder = write_model("Dataset007", "3d_fullres", configuration((2, 2, 2), (12, 16, 16)))
    code, scan = "LPS" if family == "mrsegmentator" else "RAS", nibabel.load("ct.nii.gz")
    expected = reoriented(autoseg.Predictor(folder)(reoriented(scan, code)), "AIL")
    if family == "totalsegmentator":
        name = "Dataset291_TotalSegmentator_part1_organs_1559subj"
        write(folder / "plans.json", read(folder / "plans.json") | {"dataset_name": name})
    elif family == "mrsegmentator":
        write(folder / "version.json", {"weights_version": 1.2})
    else:
        write(folder.parent / "model_version.json", {"url": MODELS["moose-organs"].parts[0].address})
    assert np.array_equal(autoseg.Predictor(folder)(reoriented(scan, "AIL")).dataobj, expected.dataobj)


def test_a_public_model_starts_a_fine_tuning():
    install("totalsegmentator-fast")
    ok("plan", plain_dataset(Path("balls")), "-w", "w", "--time", "20s", "--init", "totalsegmentator-fast")
    assert "keep their outputs" in ok("train", "-w", "w", "--fold", 0, "--steps", 1)


def test_a_series_gets_a_dicom_segmentation_with_the_labels_names():
    install("totalsegmentator-fast")
    write_series("series", image := balls(0, shape=(21, 19, 14))[0])
    ok("predict", "-m", "totalsegmentator-fast", "-i", "series", "-o", "masks")
    ok("predict", "-m", "totalsegmentator-fast", "-i", "series", "-o", "out", "--format", "dicom-seg")
    mask, names = load(next(Path("masks").glob("*.nii.gz"))), MODELS["totalsegmentator-fast"].parts[0].labels
    segments = read_seg(next(Path("out").glob("*.dcm")), image.shape, AFFINE)
    assert mask.any()
    assert all(np.array_equal(segments[names[value - 1]], mask == value) for value in np.unique(mask[mask > 0]))
