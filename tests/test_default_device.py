"""Results do not depend on torch's default device. "meta" stands in for a GPU: any tensor made there fails the call."""

import pytest
import torch

import headscope
from headscope import tasks
from tiny import WIDTH, random_ids, tiny_model

IDS, LABELS, BASIS = random_ids(6, 9), [0, 1] * 3, torch.eye(WIDTH)[:, :5]
TASK = tasks.Task("own", [tasks.Example((3, 4), (5,), ((6,),))], "choice")
Q = torch.randn(6, 2, 9, 4, generator=torch.manual_seed(0))


def inside(block, model):
    with block, torch.no_grad():
        return model(IDS).logits


CALLS = {
    "op": lambda m: headscope.attention(Q, Q, Q, IDS, lengths=[9] * 6, targets={"third": 2})[1],
    "scores": lambda m: headscope.score_heads(m, ablate=["0.1"], examples=2).to_dict(),
    "top": lambda m: headscope.score_heads(m, IDS).top("entropy", 3),
    "patterns": lambda m: headscope.attention_patterns(m, IDS, ["1.1"], pool=4)[1, 1],
    "sweep": lambda m: headscope.ablation_sweep(m, IDS, mode="mean", at=[2, 3])["effect"],
    "attribution": lambda m: headscope.attribute_heads(m, IDS)["effect"],
    "direct": lambda m: headscope.direct_logit_attribution(m, IDS)["attribution"],
    "ablate": lambda m: inside(headscope.ablate(m, ["0.1"], mode="resample", reference=IDS + 1, positions=[2]), m),
    "patch": lambda m: inside(headscope.patch_task_vector(m, BASIS[:, 0], 1), m),
    "project": lambda m: inside(headscope.project_heads(m, ["0.1"], BASIS), m),
    "composition": lambda m: headscope.composition_scores(headscope.head_weights(m, rope_distance=3), "K"),
    "baseline": lambda m: headscope.subspace_baseline(headscope.head_weights(m), 3),
    "svd": lambda m: headscope.head_weights(m, fold_norm=True, rope_distance=3).qk[1].svd(),
    "decodability": lambda m: headscope.layer_decodability(m, IDS, LABELS, neighbours=1).overall,
    "dispersion": lambda m: headscope.dispersion_curves(m, IDS)["entropy"],
    "task": lambda m: tasks.evaluate(m, TASK).probabilities,
}


@pytest.mark.parametrize("call", CALLS)
def test_the_default_device_changes_nothing(call):
    model = tiny_model("llama")
    with torch.device("meta"):
        found = CALLS[call](model)
    torch.testing.assert_close(found, CALLS[call](model), equal_nan=True)
