"""A classifier's scores, from scikit-learn, and their page."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import metrics

from autoseg.evaluation.intervals import interval
from autoseg.reports.charts import chart
from autoseg.reports.html import Section, Table

MEASURES = {"precision": "precision", "recall": "recall", "f1": "F1", "specificity": "specificity", "auc": "AUC"}


def score_classes(truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Scores each class against the rest, and takes their mean. A score that is undefined is None."""
    guess, numbers = probabilities.argmax(axis=1), list(range(len(classes)))
    precision, recall, f1, counts = metrics.precision_recall_fscore_support(
        truth, guess, labels=numbers, zero_division=0
    )
    tables, by_class = metrics.multilabel_confusion_matrix(truth, guess, labels=numbers), {}
    for number, name in enumerate(classes):
        both, others = 0 < counts[number] < len(truth), tables[number, 0]
        seen = counts[number] or others[1]
        curve = metrics.roc_curve(truth == number, probabilities[:, number]) if both else None
        by_class[name] = {
            "images": int(counts[number]),
            "precision": float(precision[number]) if seen else None,
            "recall": float(recall[number]) if counts[number] else None,
            "f1": float(f1[number]) if seen else None,
            "specificity": float(others[0] / others.sum()) if others.any() else None,
            "auc": float(metrics.auc(*curve[:2])) if curve else None,
            "roc": [rates.tolist() for rates in curve[:2]] if curve else None,
        }
    known = {key: [row[key] for row in by_class.values() if row[key] is not None] for key in MEASURES}
    return {
        "accuracy": float(metrics.accuracy_score(truth, guess)),
        "mean": {key: float(np.mean(np.array(values))) if values else None for key, values in known.items()},
        "classes": by_class,
        "confusion": metrics.confusion_matrix(truth, guess, labels=numbers).tolist(),
    }


def tables_of(scores: dict[str, Any]) -> list[Table]:
    rows = {**scores["classes"], "mean of classes": scores["mean"]}
    cells = [
        [name, row.get("images", ""), *("-" if row[k] is None else f"{row[k]:.3f}" for k in MEASURES)]
        for name, row in rows.items()
    ]
    confusion = [[name, *row] for name, row in zip(scores["classes"], scores["confusion"], strict=True)]
    return [
        Table(["class", "images", *MEASURES.values()], cells),
        Table(["true, by predicted", *scores["classes"]], confusion),
    ]


def scores_section(title: str, scores: dict[str, Any], right: dict[str, float], slides: dict[str, int]) -> Section:
    span = " (95% interval over slides: {:.3f} to {:.3f})".format(*ends) if (ends := interval(right, slides)) else ""
    curves = {f"{name}, AUC {row['auc']:.3f}": row["roc"] for name, row in scores["classes"].items() if row["roc"]}
    charts = [chart("ROC", "1 - specificity", "recall", curves)] if curves else []
    text = f"Accuracy on {len(right)} images: {scores['accuracy']:.3f}{span}."
    return Section(title, text, tables=tables_of(scores), charts=charts)
