"""`predict` for one series of a large export, before and after its headers are indexed, in processor time.

python -m tests.benchmarks.dicom_index [FILES]     # 100,000 by default, in series of 200
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pydicom

from tests.benchmarks.harness import AUTOSEG, DATA, ROOT
from tests.dicom_files import write_series
from tests.helpers import balls

SLICES, STEM = 200, "1.2.3.1000000"


def write_export(root, series):
    """Tiny slices, with all the other attributes of a real CT's header."""
    image, real = np.resize(balls(0)[0].T, (SLICES, 22, 24)).T, pydicom.dcmread(min(DATA.glob("ct-dicom/series/*")))
    contents = []
    for level, path in enumerate(write_series(root.with_name("template"), image, SeriesInstanceUID=STEM)):
        real.update(pydicom.dcmread(path))
        real.SOPInstanceUID, real.file_meta.TransferSyntaxUID = f"{STEM}.{level}", pydicom.uid.ExplicitVRLittleEndian
        real.save_as(path)
        contents.append(path.read_bytes())
    for number in range(series):
        (folder := root / f"patient{number // 4}" / f"series{number % 4}").mkdir(parents=True)
        for level, content in enumerate(contents):
            (folder / f"IM{level}").write_bytes(content.replace(STEM.encode(), f"1.2.3.{1000000 + number}".encode()))


def seconds_of(*command, **options):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True, **options)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def main():
    series = int(sys.argv[1] if sys.argv[1:] else 100_000) // SLICES
    with tempfile.TemporaryDirectory() as scratch:
        write_export(export := Path(scratch, "export"), series)
        environment, model = os.environ | {"XDG_CACHE_HOME": scratch}, ROOT / "tests/released/0bef061/model.zip"

        def predict(source, target, *options):
            command = AUTOSEG, "predict", "-m", model, "--no-tta", "-i", source, "-o", Path(scratch, target), *options
            return seconds_of(*command, env=environment)

        predict(export.with_name("template"), "device")  # which measures the device
        alone = predict(export.with_name("template"), "alone")
        first, second = (predict(export, name, "--shard", f"0/{series}") for name in ("first", "second"))
    print(f"{series * SLICES:,} files: first {first:.1f} s, second {second:.1f} s, that series alone {alone:.1f} s")
    print(f"{first / second:.1f} times as fast; {(first - alone) / (second - alone):.1f} times in finding the series")


if __name__ == "__main__":
    main()
