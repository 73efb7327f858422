import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from headscope.concepts import neighbours
from headscope.concepts.neighbours import knn_decodability


@pytest.mark.parametrize("offset", [0, 1e4])
def test_matches_scikit_learn_on_each_layer(offset, monkeypatch):
    monkeypatch.setattr(neighbours, "_DISTANCES_AT_ONCE", 1000)
    torch.manual_seed(0)
    labels = torch.randint(3, (90,))
    states = torch.randn(4, 90, 5) + torch.arange(4.0)[:, None, None] * torch.eye(5)[labels] + offset
    found = knn_decodability(states, labels)
    for layer, cloud in enumerate(states.double()):
        votes = torch.tensor(KNeighborsClassifier(10, algorithm="kd_tree").fit(cloud, labels).predict_proba(None))
        winners = (votes == votes.amax(1, keepdim=True)).float()
        credit = (winners / winners.sum(1, keepdim=True))[range(90), labels]
        assert found.overall[layer] == pytest.approx(credit.mean())
        assert found.per_label[2][layer] == pytest.approx(credit[labels == 2].mean())
    assert found.overall[0] < 0.5 < 0.9 < found.overall[3]


@pytest.mark.parametrize(("voters", "width", "group_size"), [(1, 2, 1), (10, 2, 1), (10, 32, 1), (3, 4, 2)])
def test_the_standard_error_is_the_spread_between_fresh_samples(voters, width, group_size):
    torch.manual_seed(0)
    samples, groups = 1000, torch.arange(60 * group_size) // group_size
    states = torch.randn(samples, 60, width)[:, groups] + 0.3 * torch.randn(samples, len(groups), width)
    found = knn_decodability(states, groups % 2, neighbours=voters, groups=groups if group_size > 1 else None)
    assert found.stderr.square().mean().sqrt() == pytest.approx(found.overall.std().item(), rel=0.15)


def test_two_points_that_vote_for_each_other_count_as_one_in_the_standard_error():
    pairs = torch.arange(2000) // 2
    labels = torch.tensor([0, 0, 1, 1, 0, 1, 1, 0]).repeat(250)  # half of the pairs agree
    found = knn_decodability((pairs + 0.1 * (torch.arange(2000) % 2))[:, None], labels, neighbours=1)
    assert found.stderr == pytest.approx(0.5 / 1000**0.5, rel=2e-3)


def test_a_point_does_not_vote_for_itself():
    found = knn_decodability([[0.0], [1.0], [10.0], [11.0], [20.0], [21.0]], list("abbbaa"), neighbours=1)
    assert found.overall.shape == ()
    assert (found.overall, found.per_label["a"], found.chance) == pytest.approx((4 / 6, 2 / 3, 0.5))


def test_identical_states_score_chance_for_every_label():
    found = knn_decodability(torch.full((800, 7), 0.1), torch.arange(800) // 200)
    assert list(found.per_label.values()) == pytest.approx([0.25] * 4, abs=0.08)


@pytest.mark.parametrize(
    ("states", "labels", "message"),
    [
        (torch.zeros(12, 2), [0, 1] * 7, "for 14 labels"),
        (torch.zeros(4, 2), [0, 1] * 2, "from 1 to 3, not 10"),
        (torch.zeros(12, 2), ["a"] * 12, "at least two labels"),
        (torch.zeros(12, 2), list(torch.arange(12) % 2), "one string or integer"),
        (torch.full((12, 2), torch.nan), [0, 1] * 6, "NaN"),
    ],
)
def test_refusals(states, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        knn_decodability(states, labels)


def test_a_vote_that_separate_clusters_would_lose_is_refused():
    labels = torch.arange(15) // 5
    states = torch.randn(15, 3, generator=torch.manual_seed(0)) + 100 * torch.eye(3)[labels]
    with pytest.raises(ValueError, match="neighbours=7 or fewer"):
        knn_decodability(states, labels)
    assert knn_decodability(states, labels, neighbours=7).overall == 1


def test_points_of_one_group_do_not_vote_for_each_other():
    groups = torch.arange(400) // 4
    states, labels = torch.randn(100, 8, generator=torch.manual_seed(0))[groups], groups % 2
    assert knn_decodability(states, labels, neighbours=3).overall == 1
    assert knn_decodability(states, labels, neighbours=3, groups=groups).overall == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("groups", [None, torch.arange(300) // 3])
@pytest.mark.parametrize("kind", ["plain", "tight clusters", "outlier", "lattice", "tiny", "huge"])
def test_screening_in_float32_changes_no_neighbour(kind, groups, monkeypatch):
    monkeypatch.setattr(neighbours, "_DISTANCES_AT_ONCE", 40_000)
    noise = torch.randn(300, 270, dtype=torch.float64, generator=torch.manual_seed(0))
    cloud = {
        "plain": noise,
        "tight clusters": noise[torch.arange(300) % 4] + noise * torch.logspace(-5, 0, 300)[:, None],
        "outlier": torch.cat([noise[:1] * 1e6, noise[1:]]),
        "lattice": noise[:, :5].round(),
        "tiny": noise * 1e-25,
        "huge": noise * 1e25,
    }[kind]
    screened = neighbours._nearest(cloud, groups, 5)
    monkeypatch.setattr(neighbours, "_SCREEN_FROM", 1000)
    assert torch.equal(screened.sort().values, neighbours._nearest(cloud, groups, 5).sort().values)
