"""Dispersion curves against each model's eager attention, and against uniform attention."""

import pytest
import torch
from matplotlib.figure import Figure

import headscope
from headscope.batches.sequences import MicroBatch
from headscope.engine.runner import Runner
from tiny import HEADS, LAYERS, random_ids, tiny_model

ROWS = [random_ids(length, seed=length).tolist() for length in (5, 13, 9)]


def eager_curves(model, exclude_first=False):
    """[measures, layers, heads, rows, T], NaN past each row's end."""
    values = torch.full((3, LAYERS, HEADS, len(ROWS), 13), torch.nan)
    for index, row in enumerate(ROWS):
        with torch.no_grad():
            weights = torch.cat(model(torch.tensor([row]), output_attentions=True).attentions).double()
        if exclude_first:
            weights = weights[..., 1:] / weights[..., 1:].sum(3, keepdim=True)
        entropy = torch.special.entr(weights).sum(3)
        values[:, :, :, index, : len(row)] = torch.stack([entropy, weights.amax(3), entropy.exp()])
    return values


def stacked(found):
    return torch.stack([found[name] for name in ("entropy", "max_weight", "effective_keys")])


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gpt_neo", "bert"])
def test_curves_are_means_over_the_sequences_that_reach_each_position(family):
    model = tiny_model(family)
    found = headscope.dispersion_curves(model, ROWS)
    torch.testing.assert_close(stacked(found), eager_curves(model).nanmean(3), atol=1e-4, rtol=1e-4)
    assert found.counts.tolist() == [3] * 5 + [2] * 4 + [1] * 4
    assert found.positions.tolist() == list(range(13))


def test_bins_a_stream_chosen_layers_and_no_first_key():
    model = tiny_model("llama")
    stream = (torch.tensor([row]) for row in ROWS)
    found = headscope.dispersion_curves(model, stream, layers=[0, 1], bin_size=6, exclude_first=True)
    expected = torch.stack([part.nanmean((3, 4)) for part in eager_curves(model, True).split(6, 4)], 3)
    torch.testing.assert_close(stacked(found)[:, :2], expected[:, :2], atol=1e-4, rtol=1e-4)
    assert found["entropy"][2].isnan().all()
    assert found.counts.tolist() == [14, 9, 1]
    assert found.positions.tolist() == pytest.approx([40 / 14, 8, 12])


@pytest.mark.parametrize("one_by_one", [False, True])
def test_standard_errors_count_each_sequence_once_in_a_bin(monkeypatch, one_by_one):
    model = tiny_model("llama")
    if one_by_one:
        monkeypatch.setattr(Runner, "micro_batches", lambda _, __, sequences: (MicroBatch([s]) for s in sequences))
    found = headscope.dispersion_curves(model, ROWS, bin_size=6, exclude_first=True)
    expected = []
    for part in eager_curves(model, True)[2].double().split(6, 3):
        sums, counts = part.nansum(3), part.isfinite().sum(3)
        residuals = sums - counts * part.nanmean((2, 3))[..., None]
        units = (counts > 0).sum(2).double()
        error = (residuals.square().sum(2) * units / (units - 1)).sqrt() / counts.sum(2)
        expected.append(error.where(units > 1, torch.nan).float())
    torch.testing.assert_close(
        found.stderr["effective_keys"], torch.stack(expected, 2), atol=1e-4, rtol=1e-4, equal_nan=True
    )


def test_uniform_attention_spreads_over_every_key_and_a_window_stops_it():
    model = tiny_model("qwen2")  # its layers 0 and 2 have a window of 5
    for layer in model.model.layers:
        for weight in layer.self_attn.q_proj.parameters():
            torch.nn.init.zeros_(weight)
    found, keys = headscope.dispersion_curves(model, random_ids(2, 40)), torch.arange(1.0, 41)
    torch.testing.assert_close(found["effective_keys"][:2, 0], torch.stack([keys.clamp(max=5), keys]))
    torch.testing.assert_close(found["max_weight"][1, 3], 1 / keys)
    assert found.summary()["growth"][:, 0].tolist() == pytest.approx([0, 1, 0], abs=1e-4)
    assert found.to_frame().loc[(1, 2, 9), "effective_keys"] == pytest.approx(10)
    assert "growth" in repr(found)

    lines = {line.get_label(): line for line in found.plot("entropy", heads=["1.0"], ax=Figure().subplots()).lines}
    assert lines["head 1.0"].get_ydata() == pytest.approx(lines["uniform attention"].get_ydata(), abs=1e-5)


def test_bad_arguments_are_named():
    model = tiny_model("gpt2")
    with pytest.raises(ValueError, match="bin_size must be at least 1"):
        headscope.dispersion_curves(model, bin_size=0)
    with pytest.raises(ValueError, match="no row is left"):
        headscope.dispersion_curves(model, [5], exclude_first=True)
    with pytest.raises(ValueError, match="did you mean 'entropy'"):
        headscope.dispersion_curves(model, ROWS)["entrop"]
