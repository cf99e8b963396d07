"""Masks scored against references."""
