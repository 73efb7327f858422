"""Edits and readings of a Llama, made with plain hooks on one unpadded sequence."""

from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F


@contextmanager
def replacing(model, replacements, positions=slice(None)):
    """Gives each (layer, head) the output [T, size], or the number, at those positions. Yields {layer: outputs}."""
    outputs = {}

    def hook(layer):
        def replace(_, args):
            z = args[0].unflatten(2, (model.config.num_attention_heads, -1)).clone()
            for (at, head), new in replacements.items():
                if at == layer:
                    z[0, positions, head] = new[positions] if torch.is_tensor(new) else new
            outputs[layer] = z[0]
            return (z.flatten(2),)

        return replace

    with ExitStack() as stack:
        for layer, block in enumerate(model.model.layers):
            stack.enter_context(block.self_attn.o_proj.register_forward_pre_hook(hook(layer)))
        yield outputs


def logits_with(model, ids, replacements, positions=slice(None)):
    with replacing(model, replacements, positions):
        return model(ids[None], use_cache=False).logits[0]


@torch.no_grad()
def outputs_of(model, ids, heads):
    """(layer, head) -> its output [T, size]."""
    with replacing(model, {}) as outputs:
        model(ids[None])
    return {(layer, head): outputs[layer][:, head] for layer, head in heads}


def logits_with_vector(model, ids, vector, layer, position):
    """With the residual stream after that layer replaced at that position."""

    def replace(_, args, output):
        return output.index_copy(1, torch.tensor([position]), vector[None, None])

    with model.model.layers[layer].register_forward_hook(replace):
        return model(ids[None], use_cache=False).logits[0]


def token_losses(logits, ids):
    return F.cross_entropy(logits[:-1], ids[1:], reduction="none")


@torch.no_grad()
def direct_attribution(model, ids, right, wrong, replacements=None):
    """[layers, heads]: what each head adds directly to logit(right) - logit(wrong) at the last token."""
    streams, norm = [], model.model.norm
    watch = norm.register_forward_pre_hook(lambda _, args: streams.append(args[0][0, -1]))
    with watch, replacing(model, replacements or {}) as outputs:
        model(ids[None])
    scale = (streams[0].square().mean() + model.config.rms_norm_eps).rsqrt()
    direction = (model.lm_head.weight[right] - model.lm_head.weight[wrong]) * norm.weight * scale
    seen = [direction @ block.self_attn.o_proj.weight for block in model.model.layers]
    return torch.stack([(z[-1] * seen[layer].view_as(z[-1])).sum(1) for layer, z in outputs.items()])
