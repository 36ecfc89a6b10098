"""Schrödinger–Föllmer sampling and Schrödinger bridges for NumPyro."""

from numpyro_sb import bridges, plots, processes
from numpyro_sb.adaptation.report import SamplingWarning
from numpyro_sb.external.wrapper import wrap_external
from numpyro_sb.infer.follmer import SchrodingerFollmer
from numpyro_sb.infer.paths import paths
from numpyro_sb.infer.sampling import sample
from numpyro_sb.infer.soft import SoftSchrodingerBridge
from numpyro_sb.workflow.comparison import compare
from numpyro_sb.workflow.conversion import to_arviz
from numpyro_sb.workflow.cross_validation import cross_validate
from numpyro_sb.workflow.diagnosis import diagnose
from numpyro_sb.workflow.evidence import log_evidence
from numpyro_sb.workflow.model_choice import compare_models
from numpyro_sb.workflow.modes import summarize_modes
from numpyro_sb.workflow.sensitivity import assess_sensitivity

__all__ = [
    "SamplingWarning",
    "SchrodingerFollmer",
    "SoftSchrodingerBridge",
    "assess_sensitivity",
    "bridges",
    "compare",
    "compare_models",
    "cross_validate",
    "diagnose",
    "log_evidence",
    "paths",
    "plots",
    "processes",
    "sample",
    "summarize_modes",
    "to_arviz",
    "wrap_external",
]
