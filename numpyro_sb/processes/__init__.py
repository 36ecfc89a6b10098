"""Föllmer and soft-constrained drifts, and the simulator that turns them into weighted paths."""

from numpyro_sb.numerics.ipf import ConvergenceError
from numpyro_sb.processes.drifts import (
    Drift,
    DriftValue,
    follmer_potential,
    mixture_drift,
    monte_carlo_drift,
    point_drift,
)
from numpyro_sb.processes.joint import joint_drift, joint_potential, simulate_joint
from numpyro_sb.processes.sde import Paths, brownian_bridge, simulate
from numpyro_sb.processes.soft import SoftGaussian, soft_cost, soft_drift, soft_gaussian
from numpyro_sb.processes.soft_ipf import SoftSolution, soft_drift_from_law

__all__ = [
    "ConvergenceError",
    "Drift",
    "DriftValue",
    "Paths",
    "SoftGaussian",
    "SoftSolution",
    "brownian_bridge",
    "follmer_potential",
    "joint_drift",
    "joint_potential",
    "mixture_drift",
    "monte_carlo_drift",
    "point_drift",
    "simulate",
    "simulate_joint",
    "soft_cost",
    "soft_drift",
    "soft_drift_from_law",
    "soft_gaussian",
]
