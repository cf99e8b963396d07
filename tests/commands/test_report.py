import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import balls, ok, read, refused, save, write

NAMES = ("<script>alert(1)<", "=1+1", '"><img src=x onerror=alert(2)>')


def browse(path):
    """The page's text and its count of pictures. It must load nothing, log nothing, and let its surfaces turn."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for name in ("console", "pageerror", "dialog"):
            page.on(name, lambda event: events.append(event))
        page.on("request", lambda request: request.url.startswith(("data:", "file:")) or events.append(request))
        page.goto(Path(path).resolve().as_uri())
        canvas = page.locator("canvas")
        before = canvas.screenshot()
        canvas.hover()
        page.mouse.down()
        page.mouse.move(50, 50, steps=3)
        assert canvas.screenshot() != before
        assert page.evaluate("document.scripts.length") == 1
        pictures = page.evaluate("[...document.images].filter(image => image.naturalWidth > 100).length")
        assert events == []
        return page.inner_text("body"), pictures


def test_the_pages_work_offline_and_names_stay_text(dataset):
    for number, name in enumerate(NAMES, 6):
        for folder, array in zip(("images", "labels"), balls(number), strict=True):
            save(dataset / folder / f"{name}.nii.gz", array * (1 + 9 * (folder == "images" and number == 7)))
    write(dataset / "dataset.json", {"labels": {"</script><b>shell": 1, "core": 2}})
    ok("plan", dataset, "--time", "20s")
    write("runs/data/splits.json", [{"train": [f"case{n}" for n in range(6)], "val": NAMES}])
    ok("train", "--fold", 0, "--steps", 40)
    ok("report")
    text, pictures = browse("runs/data/report.html")
    assert pictures == 4  # the patch, and three cases
    assert "=1+1\tdeviation of intensities" in text
    for words in (*NAMES, "</script><b>shell", "Learning curves", "Muon", " to 0."):
        assert words in text
    masks = "runs/data/models/3d_fullres/fold_0/validation"
    ok("evaluate", "-p", masks, "-r", dataset / "labels", "--html", "scores.html")
    text, pictures = browse("scores.html")
    assert pictures == 3
    assert all(words in text for words in (*NAMES, "HD95"))


def test_a_report_needs_neither_a_model_nor_the_dataset_and_replaces_only_a_report(dataset):
    ok("plan", dataset)
    shutil.rmtree(dataset)
    for _ in range(2):
        ok("report")
    assert "The patch cannot be drawn" in Path("runs/data/report.html").read_text()
    assert "Choose another name" in refused("report", "-o", "runs/data/plan.json")


def test_tensorboard_reads_the_learning_curve(trained):
    fold = trained / "models/3d_fullres/fold_0"
    points = EventAccumulator(str(fold / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in points] == list(range(1, 81))
    assert [point.value for point in points] == pytest.approx(
        [v for _, v in read(fold / "curves.json")["series"]["loss"]]
    )
    assert points[-1].value < points[0].value - 0.5
