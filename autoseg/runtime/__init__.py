"""Devices, their measured speed, and the engines that run a network on them."""
