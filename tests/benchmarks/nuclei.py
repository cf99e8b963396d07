"""`cells segment` against Herlev's masks, on the half of the slides that played no part in tuning.

python -m tests.benchmarks.nuclei HERLEV [--tuning]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from autoseg.cells.images import find_images, read_image, slide_of
from autoseg.cells.nucleus import NUCLEUS, segment_cell
from tests.helpers import dice


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("herlev", type=Path)
    parser.add_argument("--tuning", action="store_true", help="score the other half")
    arguments = parser.parse_args()
    paths = find_images(arguments.herlev)
    slides = sorted(set(map(slide_of, paths)))[0 if arguments.tuning else 1 :: 2]
    rows = []
    for path in (path for path in paths if slide_of(path) in slides):
        image, truth = read_image(path), read_image(path.with_name(f"{path.stem}-d.bmp"))
        blue = np.where(truth[..., 0] < 50, truth[..., 2], 0)  # bright in the nucleus, dark in the cytoplasm
        started = time.process_time()
        mask = segment_cell(image)
        rows.append((time.process_time() - started, dice(mask == NUCLEUS, blue == 255), dice(mask > 0, blue > 100)))
    seconds, nucleus, cell = np.array(rows).T
    print(f"{len(rows)} cells of {len(slides)} slides, {seconds.mean():.3f} s of processor time a cell")
    print(f"Dice: nucleus {nucleus.mean():.3f}, {np.mean(nucleus < 0.5):.1%} under 0.5; cell {cell.mean():.3f}")


if __name__ == "__main__":
    main()
