import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from headscope.studies import run_concepts
from headscope.studies.concepts import last_states, patching_errors
from headscope.studies.regression_task import Mixture, Regressor, baseline_predictions, basis_masks

MIXTURE = Mixture(basis_masks(8, 4, 2, overlap=0), examples=12, noise=0.1)


def test_bases_are_disjoint_or_share_coordinates_with_the_next():
    assert basis_masks(4, 2, 2, overlap=0).tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]
    assert basis_masks(3, 3, 2, overlap=1).tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 1]]


def test_answers_depend_on_the_prompts_basis_alone():
    torch.manual_seed(0)
    prompts = MIXTURE.balanced(200)
    assert torch.equal(prompts.w != 0, MIXTURE.masks[prompts.basis] == 1)
    assert (prompts.y - torch.einsum("ped,pd->pe", prompts.x, prompts.w)).std() == pytest.approx(0.1, abs=0.005)


def test_baselines():
    torch.manual_seed(0)
    prompts = MIXTURE.balanced(8)
    found = baseline_predictions(prompts, MIXTURE, lasso_alpha=0.03)
    x, y = prompts.x[0].double().numpy(), prompts.y[0].double().numpy()
    for seen in (1, 5, 11):
        ridge = Ridge(0.1**2, fit_intercept=False).fit(x[:seen, :2], y[:seen])
        assert found["known_basis"][0, seen] == pytest.approx(ridge.predict(x[:, :2])[seen], abs=1e-5)
        assert found["least_squares"][0, seen] == pytest.approx(x[seen] @ np.linalg.pinv(x[:seen]) @ y[:seen], abs=1e-5)
    errors = {name: (values - prompts.y)[:, 4:8].square().mean() for name, values in found.items()}
    assert errors["known_basis"] < errors["lasso"] < errors["least_squares"]


@pytest.mark.parametrize("readout", ["weights", "answer"])
def test_a_prediction_sees_its_x_and_earlier_answers_but_not_its_own(readout):
    torch.manual_seed(0)
    model, prompts = Regressor(readout, 8, 12, layers=2, heads=2, width=8), MIXTURE.balanced(1)
    for part, first_changed in {"x": 5, "y": 6}.items():
        changed = getattr(prompts, part).clone()
        changed[:, 5] += 1
        moved = (model(prompts._replace(**{part: changed})) != model(prompts)).any(0)
        assert moved.tolist() == [place >= first_changed for place in range(12)]


@torch.no_grad()
def test_patching_the_last_layer_reads_out_the_mean_state():
    torch.manual_seed(0)
    mixture = Mixture(basis_masks(4, 2, 2, overlap=0), examples=5, noise=0.1)
    model, probes, tests = (
        Regressor("weights", 4, 5, layers=2, heads=2, width=8),
        mixture.balanced(3),
        mixture.balanced(4),
    )
    means = torch.stack([last_states(model, probes)[1, probes.basis == basis].mean(0) for basis in (0, 1)])
    weights = model.transformer.unembedding(model.transformer.norm(means))
    errors = patching_errors(model, probes, tests)
    for kind, basis in {"positive": tests.basis, "other": 1 - tests.basis}.items():
        expected = ((weights[basis] * tests.x[:, -1]).sum(1) - tests.y[:, -1]).square().mean()
        assert errors["whole"][kind][1] == pytest.approx(expected.item())

    states, direction = last_states(model, tests)[1], (means[1] - means[0]) / (means[1] - means[0]).norm()
    states += torch.outer((means[tests.basis] - states) @ direction, direction)
    predictions = (model.transformer.unembedding(model.transformer.norm(states)) * tests.x[:, -1]).sum(1)
    expected = (predictions - tests.y[:, -1]).square().mean()
    assert errors["partial"]["positive"][1] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
def test_the_bases_separate_as_the_loss_falls(tmp_path):
    """The preset's 400 steps end while the bases are still parting, so that rounding decides the result. After 1,200,
    decodability is about 0.8 whatever the seed. 300 probes put the first bound four standard errors above chance."""
    results = run_concepts(tmp_path, preset="tiny", steps=1200, probe_prompts=100)
    summary = results["summary"]
    assert summary["initial_decodability"] < summary["chance"] + 0.12
    assert summary["final_decodability"] > summary["chance"] + 0.2
    assert summary["final_loss"] < 0.6 * summary["initial_loss"]
    assert np.shape(results["curves"]["states_2d"]["after"]) == (300, 2)


def test_bases_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(ValueError, match="bases must be at most 4"):
        run_concepts(tmp_path, bases=8)
