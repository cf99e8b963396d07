"""Vessels without labels."""
