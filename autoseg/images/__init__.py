"""Resampling, preprocessing and morphology."""
