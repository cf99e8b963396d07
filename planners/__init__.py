"""Fingerprint + budget -> plan."""
