"""Decodability and dispersion: their standard errors, and curves with many or long names."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import headscope
from legibility import faults
from tiny import random_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::pyparsing.PyparsingWarning")
STATES = torch.randn(3, 48, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def ax():
    return Figure((5.6, 4.2), layout="constrained").subplots()


def span(band, x):
    """The lowest and the highest point of a band at x."""
    points = band.get_paths()[0].vertices
    heights = points[points[:, 0] == x, 1]
    return [heights.min(), heights.max()]


@pytest.mark.parametrize("size", [1, 3])
def test_decodability_has_standard_errors_over_the_prompts(ax, size):
    groups = np.arange(48) // size
    labels = groups % 2
    found = headscope.knn_decodability(STATES, labels, neighbours=3, groups=groups)
    votes = cross_val_predict(KNeighborsClassifier(3), STATES[2], labels, groups=groups, cv=LeaveOneGroupOut())
    by_prompt = (votes == labels).reshape(-1, size).mean(1)
    assert found.stderr[2] >= stats.sem(by_prompt) - 1e-6
    limits = pytest.approx(by_prompt.mean() + found.stderr[2].item() * np.array([-1, 1]), abs=1e-6)
    [errors] = found.plot(ax=ax).collections
    assert errors.get_segments()[2][:, 1] == limits
    one_layer = headscope.knn_decodability(STATES[2], labels, neighbours=3, groups=groups)
    [[error]] = (each.get_segments() for each in one_layer.plot(ax=Figure().subplots()).collections)
    assert error[:, 0] == limits


def test_chosen_layers_stand_at_their_numbers_and_older_results_have_no_errors(ax):
    shares = torch.tensor([1, 0.25, 0.5])
    headscope.LayerDecodability(shares, {"a": shares}, 0.5, {"model": "m"}, [11, 0, 1]).plot(ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0, 0.25], [1, 0.5], [11, 1]]
    assert ax.get_xticks().tolist() == [0, 1, 11]
    assert not ax.collections


def test_dispersion_has_bands_of_one_standard_error_over_the_sequences(ax):
    model, ids = tiny_model("gpt2"), random_ids(4, 6)
    alone = [headscope.dispersion_curves(model, row) for row in ids]
    values = np.array([each["entropy"][1, 2, 5] for each in alone])
    _, band = headscope.dispersion_curves(model, ids).plot("entropy", heads=["1.2"], ax=ax).collections
    assert span(band, 6) == pytest.approx(values.mean() + stats.sem(values) * np.array([-1, 1]), abs=1e-5)
    assert len(alone[0].plot(ax=Figure().subplots()).collections) == 1  # only the faint curves


@pytest.mark.parametrize("labels", [list(range(24)), ["a very long label " * 9, "$b_$"]])
def test_many_or_long_labels_leave_room_for_the_curves(ax, labels):
    headscope.knn_decodability(STATES, labels * (48 // len(labels)), neighbours=1).plot(ax=ax)
    assert [fault for fault in faults(ax.figure) if "covers a plot" not in fault] == []


def test_a_long_legend_goes_under_the_curves(ax):
    every_head = [(layer, head) for layer in range(3) for head in range(6)]
    headscope.dispersion_curves(tiny_model("gpt2"), random_ids(9)).plot(heads=every_head, ax=ax)
    assert faults(ax.figure) == []
