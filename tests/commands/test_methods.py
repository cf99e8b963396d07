"""The report's methods paragraph says what was trained, and cites what it uses."""

import html
import re
import shutil
from pathlib import Path

import autoseg
from tests.helpers import read, write


def methods(workspace):
    """The paragraph and its references."""
    section = html.unescape(autoseg.report(workspace=workspace).read_text()).partition("<h2>Methods</h2>")[2]
    text, papers = re.search("<p>(.*)</p>", section)[1], re.findall("<li>(.*?)</li>", section)
    assert list(dict.fromkeys(map(int, re.findall(r"\[(\d+)\]", text)))) == list(range(1, len(papers) + 1))
    return text, " ".join(papers)


def test_it_tells_of_the_run_and_not_of_a_later_plan(workspace):
    plan = read(workspace / "plan.json")
    trained = plan["configurations"]["3d_fullres"]
    patch, batch = "x".join(map(str, trained["patch_size"])), trained["batch_size"]
    trained["batch_size"], trained["recipe"]["optimiser"] = 7, "sgd"
    write(workspace / "plan.json", plan)
    text, papers = methods(workspace)
    assert f"80 steps on batches of {batch} patches of {patch} voxels" in text
    assert "6 cases, with 4 to train on in a fold." in text
    assert "1 fold of a 5-fold cross-validation, with 2 cases" in text
    assert "Muon" in text and "Muon" in papers
    assert "no postprocessing" in text
    assert not any(word in text for word in ("elastic", "cascade", "tested", "fine-tuned"))
    summary = read(workspace / "cross-validation.json")
    assert summary["summary_of_mean"]["dice"]["mean"] == summary["mean"]["dice"]


def test_it_tells_of_both_cascades_of_a_selected_ensemble():
    shutil.copytree(Path(__file__).parents[1] / "released/0bef061", ".", dirs_exist_ok=True)
    text, papers = methods("workspace")
    assert text.count("cascade of two stages") == 2
    assert "the two models" in text and "coarse stage was the first model's" in text
    assert "chosen on validation cases" in text
    assert "Roth" in papers and "Yuille" not in papers
