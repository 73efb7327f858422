"""What a cell of a map shows, where it stands, and in which colour."""

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import headscope
from headscope import plots
from tiny import random_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::pyparsing.PyparsingWarning")
HEAD = (1, 2)


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def colours(ax, *points):
    """Red, green and blue of the finished picture at these (x, y) of the data."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba()).astype(int)[::-1]
    return [pixels[int(y), int(x), :3] for x, y in ax.transData.transform(points)]


def hue(colour):
    return "white" if colour.min() > 240 else "blue" if colour[2] > colour[0] else "orange"


@pytest.mark.parametrize("limits", [{}, {"vmax": 2}, {"vmax": None}, {"vmin": -0.3, "vmax": 2}, {"vmin": -3}])
def test_the_hues_meet_at_zero_whatever_the_limits(ax, limits):
    plots.plot_heads([[-0.3, 0, 0.4]], mark=0, ax=ax, **limits)
    assert list(map(hue, colours(ax, (0, 0), (1, 0), (2, 0)))) == ["blue", "white", "orange"]


@pytest.mark.parametrize(("limits", "expected"), [({"vmax": 2}, (-2, 2)), ({"vmin": -0.5, "vmax": 2}, (-0.5, 2))])
def test_the_hues_of_a_signed_pattern_meet_at_zero_too(ax, limits, expected):
    ids = torch.arange(3)[None]
    weights = {headscope.Head(0, 0): torch.tensor([[[-0.3, 0, 0.4]]])}
    patterns = headscope.PatternMaps(weights, "weights", 1, ids, ids[:, 2:], ids[:, 2:], weighting="gradient")
    patterns.plot(ax=ax, **limits)
    assert ax.images[0].get_clim() == expected
    assert list(map(hue, colours(ax, (0, 0), (1, 0), (2, 0)))) == ["blue", "white", "orange"]


def test_an_infinite_value_has_the_darkest_colour_and_not_that_of_a_missing_one(ax):
    plots.plot_heads([[2.0, torch.inf]], mark=0, ax=ax)
    np.testing.assert_array_equal(*colours(ax, (0, 0), (1, 0)))


def test_one_effect_among_many_positions_keeps_its_colour_and_its_row(ax):
    effect = torch.zeros(3, 1001)
    effect[1, 501], effect[1, 502], effect[2, 1000] = -4, 1, torch.nan
    axes = {"layer": [0, 1, 2], "position": list(range(1001))}
    headscope.SiteEffects(axes, effect, {}, {}, 0.0, {"model": "m", "metric": "loss"}).plot(ax=ax)
    own, *others = colours(ax, (501.5, 1), (501.5, 0.4), (501.5, 1.6), (490, 1))
    np.testing.assert_allclose(own, 255 * np.array(ax.images[0].cmap(0.0)[:3]), atol=1)
    assert set(map(hue, others)) == {"white"}
    assert ax.get_xlim() == (-0.5, 1000.5)
    assert "largest in 1 x 4" in ax.images[0].colorbar.ax.get_ylabel()


@pytest.mark.parametrize(("setting", "options"), [("lower", {}), ("upper", {"origin": "lower"})])
def test_rows_stay_with_their_labels_under_any_origin(model, ax, setting, options):
    with matplotlib.rc_context({"image.origin": setting}):
        headscope.attention_patterns(model, random_ids(5), [HEAD]).plot(ax=ax, **options)
    assert list(map(hue, colours(ax, (0, 0), (4, 0)))) == ["blue", "white"]  # the first query sees only itself
    assert ax.yaxis_inverted() == (not options)


def test_pooled_queries_start_at_the_first_that_was_chosen(model, ax):
    headscope.attention_patterns(model, random_ids(100), [HEAD], queries=slice(45, None), pool=16).plot(ax=ax)
    assert list(ax.images[0].get_extent()) == [-0.5, 111.5, 108.5, 44.5]


def test_pooled_queries_after_padding_start_with_their_block(model, ax):
    batch = {"input_ids": random_ids(1, 100), "attention_mask": torch.arange(100)[None] >= 45}
    headscope.attention_patterns(model, batch, [HEAD], pool=16).plot(ax=ax)
    assert list(ax.images[0].get_extent()) == [31.5, 111.5, 111.5, 31.5]


def test_a_long_rollout_with_a_masked_middle_names_each_points_position(model, ax):
    real = (torch.arange(200) < 50) | (torch.arange(200) >= 120)
    found = headscope.rollout(model, {"input_ids": random_ids(1, 200), "attention_mask": real[None]})
    x, y = found.plot(ax=ax).lines[0].get_data()
    positions = [int(ax.xaxis.get_major_formatter()(each, 0)) for each in x]
    assert positions == real.nonzero()[:, 0].tolist()
    np.testing.assert_array_equal(y, found["rollout"][0, positions])
