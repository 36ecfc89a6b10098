"""Schrödinger bridges between two distributions: closed forms, Sinkhorn, IPF and learned drifts."""

from numpyro_sb.bridges.base import Bridge
from numpyro_sb.bridges.chain_ipf import ChainFit, ChainIPF, finite_chain, gaussian_chain
from numpyro_sb.bridges.chains import FiniteChain, GaussianChain
from numpyro_sb.bridges.closed_form import Gaussian, GaussianBridge, gaussian
from numpyro_sb.bridges.learned.base import FitWarning, LearnedBridge
from numpyro_sb.bridges.learned.conditioned import learn_conditioned
from numpyro_sb.bridges.learned.constrained import ConstrainedBridge
from numpyro_sb.bridges.learned.flow import FlowBridge
from numpyro_sb.bridges.learned.loading import load
from numpyro_sb.bridges.learned.methods import learn
from numpyro_sb.bridges.learned.mixture import MixtureBridge
from numpyro_sb.bridges.learned.neural import NeuralBridge
from numpyro_sb.bridges.learned.training import TrainingError
from numpyro_sb.bridges.reference import OrnsteinUhlenbeck
from numpyro_sb.bridges.sample_solvers import compute_sinkhorn_divergence, conditioned, sinkhorn
from numpyro_sb.bridges.samples import SampleBridge
from numpyro_sb.bridges.snapshots import SnapshotProcess, interpolate_snapshots
from numpyro_sb.bridges.tables import TableFit, ipf
from numpyro_sb.numerics.ipf import ConvergenceError

__all__ = [
    "Bridge",
    "ChainFit",
    "ChainIPF",
    "ConstrainedBridge",
    "ConvergenceError",
    "FiniteChain",
    "FitWarning",
    "FlowBridge",
    "Gaussian",
    "GaussianBridge",
    "GaussianChain",
    "LearnedBridge",
    "MixtureBridge",
    "NeuralBridge",
    "OrnsteinUhlenbeck",
    "SampleBridge",
    "SnapshotProcess",
    "TableFit",
    "TrainingError",
    "compute_sinkhorn_divergence",
    "conditioned",
    "finite_chain",
    "gaussian",
    "gaussian_chain",
    "interpolate_snapshots",
    "ipf",
    "learn",
    "learn_conditioned",
    "load",
    "sinkhorn",
]
