"""Labelled cases: layouts on disk, labels and folds."""
