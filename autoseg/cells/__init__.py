"""Pap images of single cells, after DeepCervix (Joshi et al. 2024). Only its own commands use this package."""
