"""`cells segment` against Herlev's masks, on the half of the slides that played no part in tuning.

python -m tests.benchmarks.nuclei HERLEV [--tuning]
python -m tests.benchmarks.nuclei HERLEV --write SETS     # the two halves as the set `herlev` of the suite
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from PIL import Image

from autoseg.cells.images import read_image, slide_of
from autoseg.cells.nucleus import CYTOPLASM, NUCLEUS, segment_cell
from tests.benchmarks.herlev import halves, true_mask
from tests.helpers import dice


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("herlev", type=Path)
    parser.add_argument("--tuning", action="store_true", help="score the other half")
    parser.add_argument("--write", type=Path, metavar="SETS")
    arguments = parser.parse_args()
    tuning, others = halves(arguments.herlev)
    if arguments.write:
        write_set(arguments.write / "herlev", tuning, others)
    else:
        score(tuning if arguments.tuning else others)


def write_set(root, train, test):
    for side, paths in (("train", train), ("test", test)):
        for folder, read in (("images", read_image), ("labels", true_mask)):
            (root / side / folder).mkdir(parents=True, exist_ok=True)
            for path in paths:
                Image.fromarray(read(path)).save(root / side / folder / f"{path.stem}.png")
    labels = {"background": 0, "cytoplasm": CYTOPLASM, "nucleus": NUCLEUS}
    (root / "train/dataset.json").write_text(json.dumps({"labels": labels}))
    (root / "groups.csv").write_text("".join(f"{path.stem},{slide_of(path)}\n" for path in train))


def score(paths):
    rows, slides = [], set(map(slide_of, paths))
    for path in paths:
        image, truth = read_image(path), true_mask(path)
        started = time.process_time()
        mask = segment_cell(image)
        rows.append((time.process_time() - started, dice(mask == NUCLEUS, truth == NUCLEUS), dice(mask > 0, truth > 0)))
    seconds, nucleus, cell = np.array(rows).T
    print(f"{len(rows)} cells of {len(slides)} slides, {seconds.mean():.3f} s of processor time a cell")
    print(f"Dice: nucleus {nucleus.mean():.3f}, {np.mean(nucleus < 0.5):.1%} under 0.5; cell {cell.mean():.3f}")


if __name__ == "__main__":
    main()
