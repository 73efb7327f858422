"""Figures of results. Every function draws on `ax=`, or on a new pyplot figure, and returns the axes."""

from headscope.core.labels import token_labels
from headscope.plots.circuits import plot_circuit
from headscope.plots.comparison import plot_comparison
from headscope.plots.concepts import plot_decodability, plot_decodability_effects, plot_layer_decodability
from headscope.plots.curves import (
    plot_evaluation,
    plot_faithfulness,
    plot_faithfulness_curve,
    plot_removal_curves,
)
from headscope.plots.dispatch import notebook_html, plot
from headscope.plots.dispersion import plot_dispersion, plot_history
from headscope.plots.effects import plot_edge_effects, plot_group_effects, plot_head_effects, plot_site_effects
from headscope.plots.heads import plot_head_values, plot_heads
from headscope.plots.patterns import circuitsvis_arguments, plot_pattern, plot_rollout
from headscope.plots.weights import plot_pairs, plot_spectra

__all__ = [
    "circuitsvis_arguments",
    "notebook_html",
    "plot",
    "plot_circuit",
    "plot_comparison",
    "plot_decodability",
    "plot_decodability_effects",
    "plot_dispersion",
    "plot_edge_effects",
    "plot_evaluation",
    "plot_faithfulness",
    "plot_faithfulness_curve",
    "plot_group_effects",
    "plot_head_effects",
    "plot_head_values",
    "plot_heads",
    "plot_history",
    "plot_layer_decodability",
    "plot_pairs",
    "plot_pattern",
    "plot_removal_curves",
    "plot_rollout",
    "plot_site_effects",
    "plot_spectra",
    "token_labels",
]
