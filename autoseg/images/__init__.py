"""Volumes, their geometry, their file formats and resampling."""
