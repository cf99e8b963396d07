"""How often `predict` would warn of a set's own test scans, and of other sets' scans. It trains nothing.

    python -m tests.benchmarks.screening SETS btcv lits acdc tof

SETS is as for the suite. The true labels stand in for the masks; for another set's scans only the scan is judged.
"""

import sys
from pathlib import Path

import numpy as np

from autoseg.datasets.layouts import open_dataset
from autoseg.datasets.references import read_reference
from autoseg.datasets.scans import load_scan
from autoseg.images.traits import scan_traits
from autoseg.inference.screening import doubts
from autoseg.plans.fingerprint import CaseFacts, CaseRecord
from autoseg.plans.provenance import History
from autoseg.workflows.provenance import provenance_of
from tests.benchmarks.harness import DATA
from tests.helpers import fingerprint, model_for, plan_for

FEW, DRAWS = 5, 40
MODEL = model_for(plan_for(fingerprint(), 600))
WITHOUT_TEST_CASES = {"abdomen": DATA / "Dataset101_AbdomenMR", "hippocampus": DATA / "Task04_Hippocampus"}


def measure(root, labels=None):
    dataset, cases = open_dataset(root), []
    for number, case in enumerate(dataset.cases):
        scan = load_scan(case.scan, None)
        mask, grid = read_reference(case.labels, scan, labels or dataset.labels).mask, scan.grid
        values, counts = np.unique(mask[mask > 0], return_counts=True)
        facts = {"name": case.name, "patient": number, "spacing": grid.spacing, "labels": values.tolist()}
        facts["volumes_mm3"] = dict(zip(values.tolist(), counts * grid.voxel_ml * 1000, strict=True))
        record = CaseRecord(files="", content=case.name, traits=scan_traits(scan))
        cases.append(CaseFacts(**facts, shape=grid.shape, shape_after_crop=grid.shape, record=record))
    return cases, dataset.labels


def flagged(labels, training, cases, *, volumes=True):
    model = MODEL.replace(labels=labels)
    envelope = provenance_of(model, training, History()).envelope
    envelope = envelope if volumes else envelope.replace(volumes_mm3={})
    count = 0
    for case in cases:
        found = {name: case.volumes_mm3.get(values[0], 0) for name, values in labels.targets.items()}
        count += bool(doubts(envelope, case.record.traits, found if volumes else {}, picture=False))
    return count


def report(sets):
    rng = np.random.default_rng(0)
    for name, (labels, training, test) in sets.items():
        line = f"{name}, {len(training)} training cases:"
        if test:
            few = [
                flagged(labels, [training[n] for n in rng.permutation(len(training))[:FEW]], test) for _ in range(DRAWS)
            ]
            line += f" {flagged(labels, training, test)} of its {len(test)} test scans"
            line += f" ({np.mean(few) / len(test):.1%} from {FEW} cases, over {DRAWS} draws);"
        for other, (_, scans, _) in sets.items():
            if other != name:
                line += f" {other} {flagged(labels, training, scans, volumes=False)}/{len(scans)}"
        print(line)


def load(root, names):
    sets = {}
    for name in names:
        training, labels = measure(WITHOUT_TEST_CASES.get(name, root / name / "train"))
        sets[name] = labels, training, [] if name in WITHOUT_TEST_CASES else measure(root / name / "test", labels)[0]
    return sets


if __name__ == "__main__":
    report(load(Path(sys.argv[1]), sys.argv[2:]))
