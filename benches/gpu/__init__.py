"""Checks and timings on an NVIDIA GPU. `report` runs them all."""
