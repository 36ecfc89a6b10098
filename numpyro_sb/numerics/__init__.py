"""Numerical building blocks that the sampler, the processes and the bridges share."""
