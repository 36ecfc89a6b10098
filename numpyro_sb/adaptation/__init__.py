"""Warm-up: find the modes, fit the reference q, and tune the sweep. NumPy and SciPy only."""
