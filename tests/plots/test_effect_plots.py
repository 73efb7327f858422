# ruff: noqa: RUF001 (the plots write true minus signs)
import dataclasses

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import headscope
from headscope.circuits.graph import Graph

pytestmark = pytest.mark.filterwarnings("error")
INFO = {"model": "$a^$", "metric": "$b^$", "mode": "resample", "method": "exact", "positions_read": 4}
LAYERS, HEADS, NAMED = [0, 1, 2], [0, 1], ["IO", "$S^$"]


def estimates(*shape, error=0.25):
    """The effects are 0, -1, 2, -3 and so on, and each one's error is `error` times its size."""
    count = torch.arange(torch.Size(shape).numel(), dtype=torch.float32)
    return (count * (-1) ** count).view(shape), {"effect": error * count.view(shape)}, {}, 1.5


def sites(error=0.25, info=(), **axes):
    return headscope.SiteEffects(axes, *estimates(*map(len, axes.values()), error=error), INFO | dict(info))


def results(error):
    graph, three = Graph(1, 1, 8, False), torch.tensor([0.0, 0.5, 1.25])
    circuit = INFO | {"circuit": "3 edges"}
    return {
        "heads": headscope.HeadEffects(*estimates(3, 2, error=error), INFO),
        "edges": headscope.EdgeEffects(graph, torch.arange(len(graph)), *estimates(len(graph), error=error), INFO),
        "groups": headscope.GroupEffects({"$c^$": [1], "a long name " * 9: [2]}, *estimates(2, error=error), INFO),
        "layers": sites(error, {"site": "mlp"}, layer=LAYERS),
        "positions": sites(error, layer=LAYERS, position=NAMED),
        "heads at positions": sites(error, layer=LAYERS, head=HEADS, position=NAMED),
        "removal": headscope.RemovalCurves([4, 0, 2], [], three, torch.ones(2, 3), error * three, INFO),
        "faithfulness": headscope.Faithfulness(0.75, error, 2.0, 3.0, -1.0, {}, circuit),
        "curve": headscope.FaithfulnessCurve(
            torch.tensor([0.01, 0.1, 1], dtype=torch.float64), torch.arange(3), three, error * three, 3.0, -1.0, circuit
        ),
    }


RESULTS = results(0.25)


def drawn(result, *args, **options):
    return result.plot(*args, ax=Figure((5.6, 4.2), layout="constrained").subplots(), **options)


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def bars(ax):
    return dict(zip(ticks(ax.yaxis), (bar.get_width() for bar in ax.patches), strict=True))


def error_bars(ax):
    return [
        segment.tolist()
        for lines in ([] if ax.images else ax.collections)  # a map's lines part its cells
        if hasattr(lines, "get_segments")
        for segment in lines.get_segments()
    ]


def test_heads_are_a_map_or_bars_of_the_largest():
    np.testing.assert_array_equal(drawn(RESULTS["heads"]).images[0].get_array(), [[0, -1], [2, -3], [4, -5]])
    ax = drawn(RESULTS["heads"], bars=2)
    assert bars(ax) == {"2.1": -5, "2.0": 4}
    assert error_bars(ax) == [[[-6.25, 0], [-3.75, 0]], [[3, 1], [5, 1]]]
    assert [text.get_text() for text in ax.texts] == ["−5.00", "+4.00"]
    assert len(bars(drawn(RESULTS["heads"], bars=True))) == 6


@pytest.mark.parametrize(("receivers", "grey"), [(["1.0.q"], 2), (["1.0.q", "m1"], 1), (["logits"], 0)])
def test_layers_with_no_path_to_the_receivers_are_grey(receivers, grey):
    effect, *rest = estimates(3, 2)
    effect[3 - max(grey, 1) :] = 0
    cells = drawn(headscope.HeadEffects(effect, *rest, INFO | {"receivers": receivers})).images[0].get_array()
    assert np.ma.getmaskarray(cells).all(1).tolist() == [False] * (3 - grey) + [True] * grey


def test_edges_and_groups_are_bars():
    ax = drawn(RESULTS["edges"], bars=2)
    assert bars(ax) == {"m0→logits": -7, "0.0→logits": 6}
    assert error_bars(ax) == [[[-8.75, 0], [-5.25, 0]], [[4.5, 1], [7.5, 1]]]
    ax = drawn(RESULTS["groups"])
    assert list(bars(ax).values()) == [0, -1]
    assert error_bars(ax) == [[[-1.25, 1], [-0.75, 1]]]
    assert ax.get_ylabel() == "layers ablated"


@pytest.mark.parametrize(
    ("effects", "texts"),
    [
        ([-12.345, 0.5, 0.00123], ["−12.3", "+0.5", "+0.0"]),
        ([0.9996, -0.25, torch.nan], ["+1.00", "−0.25", "nan"]),
        ([3.2e-6, -4e-7, 0], ["+3.20e−6", "−0.40e−6", "+0.00e−6"]),
    ],
)
def test_a_chart_has_one_precision(effects, texts):
    groups = headscope.GroupEffects({n: [n] for n in range(3)}, torch.tensor(effects), *estimates(3)[1:], INFO)
    assert [text.get_text() for text in drawn(groups).texts] == texts


def test_layers_are_a_curve_that_names_its_site():
    ax = drawn(RESULTS["layers"])
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, -1], [2, 2]]
    assert error_bars(ax)[1:] == [[[1, -1.25], [1, -0.75]], [[2, 1.5], [2, 2.5]]]
    assert "of mlp" in ax.get_ylabel().replace("\n", " ")


def test_positions_are_a_map_with_their_names_or_tokens():
    ax = drawn(RESULTS["positions"])
    np.testing.assert_array_equal(ax.images[0].get_array(), [[0, -1], [2, -3], [4, -5]])
    assert ticks(ax.xaxis) == ["IO", r"\$S^\$"]
    assert drawn(RESULTS["positions"], "IO").lines[0].get_ydata().tolist() == [0, 2, 4]
    ax = drawn(sites(info={"tokens": ["a", " b", "\n"]}, layer=[3, 5], position=[1, 2, 3]))
    assert (ticks(ax.xaxis), ticks(ax.yaxis)) == (["b 1", r"'\n' 2", "3"], ["3", "5"])
    ax = drawn(sites(layer=LAYERS, position=list(range(100, 700))))
    assert dict(zip(ax.get_xticks(), ticks(ax.xaxis), strict=True))[200] == "300"


def test_heads_at_positions_show_the_strongest_heads_or_one_position():
    result = RESULTS["heads at positions"]
    ax = drawn(result, heads=2)
    np.testing.assert_array_equal(ax.images[0].get_array(), [[8, -9], [10, -11]])
    assert ticks(ax.yaxis) == ["2.0", "2.1"]
    np.testing.assert_array_equal(drawn(result, "IO").images[0].get_array(), [[0, 2], [4, 6], [8, 10]])
    assert bars(drawn(result, bars=2)) == {r"2.1 at \$S^\$": -11, "2.1 at IO": 10}
    assert error_bars(drawn(result, "IO", bars=1)) == [[[7.5, 0], [12.5, 0]]]
    with pytest.raises(ValueError, match="no position 'end'; choose from 'IO'"):
        drawn(result, "end")


def test_heads_that_were_not_swept_get_no_row_and_no_bar():
    result = sites(layer=LAYERS, head=HEADS, position=NAMED)
    result.effect[1:] = torch.nan
    assert ticks(drawn(result).yaxis) == ["0.0", "0.1"]
    assert list(bars(drawn(result, bars=True)).values()) == [-3, 2, -1, 0]


def test_removal_curves_have_error_bars_in_order_of_count():
    assert error_bars(drawn(RESULTS["removal"]))[:2] == [[[0, 0.375], [0, 0.625]], [[2, 0.9375], [2, 1.5625]]]


def test_faithfulness_lies_between_the_model_and_nothing():
    ax = drawn(RESULTS["faithfulness"])
    assert bars(ax) == {"model (3.00)": 1, "circuit (2.00)": 0.75, "empty (−1.00)": 0}
    assert error_bars(ax) == [[[0.5, 1], [1, 1]]]


def test_faithfulness_curves_share_a_log_axis_and_give_their_areas():
    ax = drawn(RESULTS["curve"])
    assert ax.get_xscale() == "log"
    assert ax.lines[0].get_xydata().tolist() == [[0.01, 0], [0.1, 0.5], [1, 1.25]]
    assert error_bars(ax)[1] == [[0.1, 0.375], [0.1, 0.625]]
    RESULTS["curve"].plot(label="_eap", ax=ax)
    areas = f"CPR 0.81, CMD {RESULTS['curve'].cmd:.2f}"  # 0.09 * 0.25 + 0.9 * 0.875
    assert [text.get_text().strip() for text in ax.get_legend().texts] == [areas, f"_eap: {areas}"]
    assert len({line.get_color() for line in ax.get_legend().get_lines()}) == 2


def test_a_curve_from_the_empty_circuit_keeps_that_point():
    ax = drawn(dataclasses.replace(RESULTS["curve"], shares=torch.tensor([0, 0.03, 1], dtype=torch.float64)))
    RESULTS["curve"].plot(ax=ax)
    assert ticks(ax.xaxis) == ["0%", "1%", "10%", "100%"]


@pytest.mark.parametrize("name", RESULTS)
def test_a_plot_from_one_prompt_has_no_error_bars(name):
    assert not error_bars(drawn(results(torch.nan)[name]))


def test_a_notebook_shows_the_map_beside_the_bars():
    for name in ("heads", "heads at positions"):
        assert 'width="832"' in RESULTS[name]._repr_html_()


def test_a_negative_position_counts_from_the_end():
    ax = drawn(sites(layer=LAYERS, position=[0, 1]), -1, title="t")
    assert (ax.lines[0].get_ydata().tolist(), ax.get_title()) == ([-1, -3, -5], "t, at 1")
