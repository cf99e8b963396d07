"""Shapes rebuilt from masks: the volume between thick slices, and surfaces."""
