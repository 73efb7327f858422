"""The oracle for models: their own eager attention, on one unpadded sequence at a time."""

import torch

from oracle import NAMES, row_scores


@torch.no_grad()
def eager_patterns(model, ids):
    """[layers, heads, T, T] in float64, of the layers that have attention."""
    module = model.get_encoder() if model.config.is_encoder_decoder else model
    output = module(input_ids=torch.as_tensor(ids)[None], output_attentions=True, use_cache=False)
    return torch.cat([weights for weights in output.attentions if weights is not None]).double()


def eager_scores(model, sequences):
    """name -> [layers, heads]."""
    rows = [row_scores(eager_patterns(model, ids), ids) for ids in sequences]
    return {name: torch.cat([row[name] for row in rows], -1).nanmean(-1) for name in NAMES}


def assert_scores(scores, expected, tolerance=2e-5):
    for name, values in expected.items():
        torch.testing.assert_close(
            scores[name],
            values.float(),
            atol=tolerance,
            rtol=tolerance,
            equal_nan=True,
            msg=lambda m, n=name: f"{n}: {m}",
        )


def padded(sequences, side="right", width=None):
    width = width or max(map(len, sequences))
    ids, mask = torch.zeros(2, len(sequences), width, dtype=torch.long)
    for row, sequence in enumerate(sequences):
        columns = slice(width - len(sequence), None) if side == "left" else slice(len(sequence))
        ids[row, columns], mask[row, columns] = sequence, 1
    return {"input_ids": ids, "attention_mask": mask}


def snapshot(model):
    """All that a call might leave changed, in a form that == compares."""

    def describe(module):
        config = vars(module).get("config")
        hooks = [list(getattr(module, f"_{kind}_hooks")) for kind in ("forward", "forward_pre", "backward")]
        return sorted(vars(module)), module.training, hooks, config and (config._attn_implementation, config.to_dict())

    tensors = [(name, x.flatten().tolist()) for name, x in (*model.named_parameters(), *model.named_buffers())]
    return (
        [describe(module) for module in model.modules()],
        tensors,
        [(p.requires_grad, p.grad) for p in model.parameters()],
    )
