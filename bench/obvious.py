"""Public calls beside the PyTorch or transformers code that a researcher would write for the same job.

Each job takes a `Case` and returns the two as functions. The model is GPT-2's kind, and the obvious code takes the
shortcuts that are easy to see: no cache, no language-model head where none is read, and only the logits that are read.
"""

import copy
import io
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.neighbors import NearestNeighbors

import headscope
import peers

HEADS = [(1, 3), (2, 7), (4, 0)]
RIGHT, WRONG = 262, 257
QUIET = {"progress": False}
JOBS = {}


class Case(NamedTuple):
    model: object  # on SDPA
    eager: object  # the same weights on eager attention
    tokenizer: object
    ids: torch.Tensor
    large: bool

    @property
    def corrupted(self):
        return torch.cat([self.ids[:, :2], self.ids[:, 2:] + 1], 1)

    @property
    def contrast(self):
        return {"reference": self.corrupted, "metric": headscope.logit_difference(RIGHT, WRONG), **QUIET}

    def pick(self, small, large):
        return large if self.large else small


def make_case(name, large):
    model = headscope.load_model(name)
    eager = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    eager.set_attn_implementation("eager")
    ids = torch.randint(1000, 3000, (5, 170) if large else (1, 13), generator=torch.manual_seed(0))
    return Case(model, eager, transformers.AutoTokenizer.from_pretrained(name), ids, large)


def job(function):
    JOBS[function.__name__] = function
    return function


def blocks(model):
    return model.transformer.h


@contextmanager
def on_z(model, change):
    """change(layer, z [B, T, heads, size]) sees, or returns a new, input of each output projection."""

    def hook(layer, module, args):
        changed = change(layer, args[0].unflatten(2, (model.config.n_head, -1)))
        return None if changed is None else changed.flatten(2)

    with ExitStack() as hooks:
        for layer, block in enumerate(blocks(model)):
            hooks.enter_context(block.attn.c_proj.register_forward_pre_hook(partial(hook, layer)))
        yield


def zeroed(model, heads):
    chosen = {layer: torch.tensor([h for at, h in heads if at == layer]) for layer, _ in heads}
    return on_z(model, lambda layer, z: z.index_fill(2, chosen[layer], 0) if layer in chosen else None)


def outputs(model, ids):
    """Every layer's z, and the last state."""
    found = {}
    with on_z(model, found.__setitem__):
        return found, model.base_model(ids, use_cache=False)[0]


def loss(model, ids):
    return F.cross_entropy(model(ids, use_cache=False).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def difference(model, ids):
    logits = model(ids, use_cache=False, logits_to_keep=1).logits[:, -1]
    return (logits[:, RIGHT] - logits[:, WRONG]).mean()


def attentions(c):
    return c.eager.base_model(c.ids, use_cache=False, output_attentions=True).attentions


def generate(c):
    return c.model.generate(c.ids, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)


def inside(block, run):
    def run_inside():
        with block():
            return run()

    return run_inside


# Scores and patterns


@job
def score_heads(c):
    return partial(headscope.score_heads, c.model, c.ids, **QUIET), partial(peers.eager_hooks, c.eager, c.ids)


@job
def score_texts(c):
    texts = [c.tokenizer.decode(c.ids[row % len(c.ids), : 5 + row * 7 % 30]) for row in range(c.pick(2, 40))]
    c.tokenizer.pad_token = c.tokenizer.eos_token
    ours = partial(headscope.score_heads, c.model, texts, tokenizer=c.tokenizer, **QUIET)
    return ours, lambda: peers.eager_hooks(c.eager, c.tokenizer(texts, padding=True, return_tensors="pt").input_ids)


@job
def examples(c):
    def obvious():
        found = {}
        with on_z(c.eager, found.__setitem__):
            patterns = attentions(c)
        best = [w.diagonal(-1, 2, 3).transpose(0, 1).flatten(1).topk(5) for w in patterns]
        row, column = torch.unravel_index(best[2].indices[7], (len(c.ids), c.ids.shape[1] - 1))
        logits = c.model.lm_head(found[2][row, column + 1, 7] @ one_head(c, 2, 7)[3])
        return c.tokenizer.batch_decode(logits.topk(5).indices), [w.argmax(3) for w in patterns]

    def ours():
        scores = headscope.score_heads(c.model, c.ids, examples=5, tokenizer=c.tokenizer, **QUIET)
        return str(scores.examples("previous_token", "2.7"))

    return ours, obvious


@job
def compare(c):
    rows = torch.randint(1000, 3000, (2, c.pick(6, 200), 4), generator=torch.manual_seed(0))
    names = ["previous_token", "first_token", "entropy", "distance", "max_weight"]
    a, b = (headscope.score_heads(c.model, ids, scores=names, per_token=True, **QUIET) for ids in rows)

    def obvious(name):
        test = scipy.stats.ttest_ind(*(x.per_token[name].nanmean(3) for x in (a, b)), axis=2, equal_var=False)
        return test.confidence_interval(), scipy.stats.false_discovery_control(test.pvalue, axis=None) < 0.05

    return lambda: list(map(headscope.compare(a, b).significant, names)), lambda: list(map(obvious, names))


@job
def log_head_scores(c):
    return partial(headscope.log_head_scores, c.model, 0, batch=c.ids), partial(peers.eager_hooks, c.eager, c.ids)


@job
def attention_patterns(c):
    return partial(headscope.attention_patterns, c.model, c.ids, **QUIET), partial(attentions, c)


@job
def rollout(c):
    def obvious():
        row = F.one_hot(torch.tensor(-1 % c.ids.shape[1]), c.ids.shape[1]).float()[None, None]
        for weights in reversed(attentions(c)):
            row = (row + row @ weights.mean(1)) / 2
        return row

    return partial(headscope.rollout, c.model, c.ids, **QUIET), obvious


@job
def dispersion_curves(c):
    ours = partial(headscope.dispersion_curves, c.model, c.ids, **QUIET)
    return ours, lambda: [(torch.special.entr(w).sum(3).mean(0), w.amax(3).mean(0)) for w in attentions(c)]


@job
def watch(c):
    def obvious():
        out = c.eager.generate(
            c.ids, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0, output_attentions=True,
            return_dict_in_generate=True,
        )  # fmt: skip
        return [(torch.special.entr(w).sum(3), w.amax(3), w[..., 0]) for step in out.attentions for w in step]

    def ours():
        with headscope.watch(c.model) as seen:
            generate(c)
        return seen.scores

    return ours, obvious


# Edits in the user's own passes


@job
def ablate(c):
    run = partial(c.model.base_model, c.ids, use_cache=False)
    return inside(partial(headscope.ablate, c.model, HEADS), run), inside(partial(zeroed, c.model, HEADS), run)


@job
def ablate_and_generate(c):
    run = partial(generate, c)
    return inside(partial(headscope.ablate, c.model, HEADS), run), inside(partial(zeroed, c.model, HEADS), run)


@job
def block_attention(c):
    length = c.ids.shape[1]

    def hook(head, module, args, options):
        mask = torch.ones(1, c.model.config.n_head, length, length, dtype=torch.bool).tril()
        mask[:, head, 6:, 2:6] = False
        return args, options | {"attention_mask": mask}

    def obvious():
        with ExitStack() as hooks:
            for layer, head in HEADS:
                attention = blocks(c.model)[layer].attn
                hooks.enter_context(attention.register_forward_pre_hook(partial(hook, head), with_kwargs=True))
            return run()

    run = partial(c.model.base_model, c.ids, use_cache=False)
    block = partial(headscope.block_attention, c.model, HEADS, keys=slice(2, 6), queries=slice(6, None))
    return inside(block, run), obvious


@job
def patch_task_vector(c):
    vector, run = torch.randn(c.model.config.n_embd), partial(c.model.base_model, c.ids, use_cache=False)
    hook = partial(
        blocks(c.model)[2].register_forward_hook,
        lambda m, a, out: out.index_put((torch.tensor(0), torch.tensor(-1)), vector),
    )
    return inside(partial(headscope.patch_task_vector, c.model, vector, 2), run), inside(hook, run)


# Ablation and attribution


@job
def evaluate(c):
    return partial(headscope.evaluate, c.model, c.ids), partial(loss, c.model, c.ids)


@job
def evaluate_a_difference(c):
    ours = partial(headscope.evaluate, c.model, c.ids, metric=c.contrast["metric"])
    return ours, partial(difference, c.model, c.ids)


@job
def ablation_sweep(c):
    runs = [inside(partial(zeroed, c.model, heads), partial(loss, c.model, c.ids)) for heads in ([], HEADS[1:2])]
    ours = partial(headscope.ablation_sweep, c.model, c.ids, heads=HEADS[1:2], **QUIET)
    return ours, lambda: [run() for run in runs]


@job
def removal_curves(c):
    run, metric = partial(difference, c.model, c.ids), c.contrast["metric"]
    ours = partial(headscope.removal_curves, c.model, c.ids, by=HEADS, counts=[0, 3], seeds=1, metric=metric, **QUIET)
    return ours, lambda: [inside(partial(zeroed, c.model, heads), run)() for heads in ([], HEADS, HEADS)]


@job
def attribute_heads(c):
    @torch.enable_grad()
    def obvious():
        found = {}
        with on_z(c.model, lambda layer, z: found.setdefault(layer, z)):
            slopes = torch.autograd.grad(loss(c.model, c.ids), list(found.values()))
        return [-(z * slope).sum((0, 1, 3)) for z, slope in zip(found.values(), slopes, strict=True)]

    return partial(headscope.attribute_heads, c.model, c.ids, **QUIET), obvious


@job
def direct_logit_attribution(c):
    def obvious():
        found, _ = outputs(c.model, c.ids)
        direction = (c.model.lm_head.weight[RIGHT] - c.model.lm_head.weight[WRONG]) * c.model.transformer.ln_f.weight
        reads = [block.attn.c_proj.weight @ (direction - direction.mean()) for block in blocks(c.model)]
        return [(found[layer][:, -1] * read.view(found[0].shape[2:])).sum(2) for layer, read in enumerate(reads)]

    return partial(headscope.direct_logit_attribution, c.model, c.ids, RIGHT, WRONG), obvious


@job
def copying_scores(c):
    def obvious():
        found, scores = {}, []
        with on_z(c.eager, found.__setitem__):
            patterns = attentions(c)
        columns = c.model.lm_head.weight[c.ids] * c.model.transformer.ln_f.weight
        for layer, block in enumerate(blocks(c.model)):
            reads = F.linear(columns, block.attn.c_proj.weight).view(found[0].shape)
            logits = torch.einsum("bqhd,bkhd->bhqk", found[layer], reads).tril()
            raised = (logits - logits.mean(3, keepdim=True)).relu()
            scores.append(raised.gather(3, patterns[layer].argmax(3, keepdim=True))[..., 0] / raised.sum(3))
        return scores

    return partial(headscope.copying_scores, c.model, c.ids), obvious


# Circuits. The obvious code patches one path: from a head to the logits.


def patch_one_path(c):
    (clean, _), (corrupted, _) = outputs(c.model, c.ids), outputs(c.model, c.corrupted)
    weight = blocks(c.model)[2].attn.c_proj.weight.unflatten(0, clean[2].shape[2:])[7]
    change = (corrupted[2] - clean[2])[:, :, 7] @ weight
    with c.model.transformer.ln_f.register_forward_pre_hook(lambda module, args: args[0] + change):
        return difference(c.model, c.ids)


@job
def patch_edges(c):
    return partial(headscope.patch_edges, c.model, c.ids, ["2.7->logits"], **c.contrast), partial(patch_one_path, c)


@job
def path_patching(c):
    ours = partial(headscope.path_patching, c.model, c.ids, ["logits"], heads=["2.7"], **c.contrast)
    return ours, partial(patch_one_path, c)


@job
def faithfulness(c):
    def obvious():
        corrupted, _ = outputs(c.model, c.corrupted)
        kept = torch.zeros(c.model.config.n_layer, c.model.config.n_head, 1, dtype=torch.bool)
        kept[tuple(zip(*HEADS, strict=True))] = True
        with on_z(c.model, lambda layer, z: z.where(kept[layer], corrupted[layer])):
            return difference(c.model, c.ids), run()

    run = partial(difference, c.model, c.ids)
    return partial(headscope.faithfulness, c.model, c.ids, dict.fromkeys(HEADS, slice(None)), **c.contrast), obvious


# States and tasks


def last_states(c, ids):
    return torch.stack([x[:, -1] for x in c.model.base_model(ids, use_cache=False, output_hidden_states=True)[1][1:]])


def prompts(c):
    """Short ones, and their labels."""
    ids = c.ids.flatten()[:840].view(-1, 7) if c.large else c.ids[0, :12].view(-1, 2)
    return ids, torch.arange(len(ids)) % 2


def vote(states, labels, neighbours):
    nearest = NearestNeighbors(n_neighbors=neighbours).fit(states).kneighbors(return_distance=False)
    return (labels[nearest].mode(1).values == labels).float().mean()


@job
def residual_states(c):
    return partial(headscope.residual_states, c.model, c.ids, **QUIET), partial(last_states, c, c.ids)


@job
def head_outputs(c):
    return partial(headscope.head_outputs, c.model, c.ids, HEADS, **QUIET), partial(outputs, c.model, c.ids)


@job
def decodability_sweep(c):
    def run():
        return vote(last_states(c, ids)[-1], labels, 3)

    ids, labels = prompts(c)
    ours = partial(headscope.decodability_sweep, c.model, ids, labels, -1, heads=HEADS[:1], neighbours=3, **QUIET)
    return ours, lambda: [inside(partial(zeroed, c.model, heads), run)() for heads in ([], HEADS[:1])]


@job
def task_vectors(c):
    ids, labels = prompts(c)
    ours = partial(headscope.task_vectors, c.model, ids, labels, -1, **QUIET)
    return ours, lambda: torch.zeros(2, c.model.config.n_embd).index_add(0, labels, last_states(c, ids)[-1])


@job
def layer_decodability(c):
    ids, labels = prompts(c)
    ours = partial(headscope.layer_decodability, c.model, ids, labels, neighbours=3, **QUIET)
    return ours, lambda: [vote(states, labels, 3) for states in last_states(c, ids)]


@job
def knn_decodability(c):
    states = torch.randn(c.pick(60, 3000), 768)
    labels = torch.arange(len(states)) % 3
    return partial(headscope.knn_decodability, states, labels), partial(vote, states, labels, 10)


@job
def evaluate_a_task(c):
    task = headscope.tasks.ioi(c.tokenizer, c.pick(2, 60))
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(example.prompt) for example in task.examples], True)
    return partial(headscope.tasks.evaluate, c.model, task, **QUIET), partial(difference, c.model, ids)


# Weights


def matrices(c):
    """W_Q, W_K, W_V [layers, heads, d, size] and W_O [layers, heads, size, d]."""
    heads = c.model.config.n_head
    qkv = torch.stack([block.attn.c_attn.weight for block in blocks(c.model)]).unflatten(2, (3, heads, -1))
    return *qkv.permute(2, 0, 3, 1, 4), torch.stack([b.attn.c_proj.weight for b in blocks(c.model)]).unflatten(
        1, (heads, -1)
    )


def one_head(c, layer, head):
    attention, heads = blocks(c.model)[layer].attn, c.model.config.n_head
    qkv = attention.c_attn.weight.unflatten(1, (3, heads, -1))[:, :, head]
    return *qkv.unbind(1), attention.c_proj.weight.unflatten(0, (heads, -1))[head]


@job
def head_weights(c):
    def ours():
        weights = headscope.head_weights(c.model)
        return (weights.W_Q, weights.W_K, weights.W_V, weights.W_O) if c.large else weights.ov[2, 7].svdvals()

    return ours, c.pick(
        lambda: peers.factored_svd(*one_head(c, 2, 7)[2:])[1], lambda: [x.contiguous() for x in matrices(c)]
    )


def pairs(c):
    return [(1, head) for head in range(c.pick(1, 6))], [(4, head) for head in range(c.pick(1, 6))]


def for_pairs(c, score, prepare=lambda x: x):
    """score(writer's OV, reader's QK) of every pair."""
    writers, readers = ([one_head(c, *head) for head in side] for side in pairs(c))
    ovs, qks = [prepare((v, o)) for _, _, v, o in writers], [prepare((q, k.T)) for q, k, _, _ in readers]
    return [score(ov, qk) for ov in ovs for qk in qks]


def on_pairs(c, call, *arguments):
    writers, readers = pairs(c)
    return partial(call, headscope.head_weights(c.model), *arguments, writers=writers, readers=readers, **QUIET)


def dense(factors):
    return factors[0] @ factors[1]


@job
def composition_scores(c):
    obvious = partial(for_pairs, c, lambda ov, qk: (ov @ qk.T).norm() / ov.norm() / qk.norm(), dense)
    return on_pairs(c, headscope.composition_scores, "K"), obvious


@job
def diagonal_scores(c):
    def score(ov, qk):
        product = qk @ ov.T
        return (product.diagonal().mean() - product.mean()) / product.std()

    return on_pairs(c, headscope.diagonal_scores), partial(for_pairs, c, score, dense)


@job
def subspace_scores(c):
    obvious = partial(
        for_pairs, c, lambda ov, qk: torch.linalg.svdvals(ov[:10] @ qk[:10].T)[0], lambda x: peers.factored_svd(*x)[2]
    )
    return on_pairs(c, headscope.subspace_scores), obvious


@job
def eigenvalue_copying_scores(c):
    def obvious():
        *_, v, o = matrices(c)
        unembedding = c.model.lm_head.weight
        values = torch.linalg.eigvals(o @ ((unembedding - unembedding.mean(0)).T @ unembedding) @ v)
        return values.real.sum(2) / values.abs().sum(2)

    return partial(headscope.eigenvalue_copying_scores, headscope.head_weights(c.model), **QUIET), obvious


@job
def singular_tokens(c):
    def obvious():
        u, _, vh = peers.factored_svd(*one_head(c, 2, 7)[2:])
        products = torch.cat([u.T[:count], vh[:count]]) @ c.model.lm_head.weight.T
        return c.tokenizer.batch_decode(torch.cat([products, -products]).topk(10).indices.view(-1, 1))

    count, weights = c.pick(3, 30), headscope.head_weights(c.model)
    return partial(headscope.singular_tokens, weights, "2.7", directions=count, tokenizer=c.tokenizer), obvious


@job
def bridge_subspace(c):
    def obvious():
        factors = [one_head(c, *head) for head in heads]
        return torch.linalg.svd(torch.cat([q @ k.T for q, k, _, _ in factors]), full_matrices=False).Vh[:50]

    heads = pairs(c)[1]
    return partial(headscope.bridge_subspace, headscope.head_weights(c.model), heads, 50), obvious


@job
def project_heads(c):
    heads, basis = pairs(c)[1], torch.linalg.qr(torch.randn(768, 50)).Q

    @contextmanager
    def in_place():
        weight = blocks(c.model)[4].attn.c_attn.weight
        saved = weight.clone()
        for head in heads:
            keys = one_head(c, *head)[1]
            keys -= basis @ (basis.T @ keys)
        yield
        weight.copy_(saved)

    run = partial(c.model.base_model, c.ids, use_cache=False)
    return inside(partial(headscope.project_heads, c.model, heads, basis), run), inside(in_place, run)


@job
def batched_svd(c):
    x = torch.randn(c.pick((20, 12), (50, 300, 90)))
    return partial(headscope.batched_svd, x), partial(torch.linalg.svd, x, full_matrices=False)


@job
def batched_svd_of_doubles(c):
    x = torch.randn(c.pick((60, 60), (700, 500))).double()
    return partial(headscope.batched_svd, x), partial(torch.linalg.svd, x, full_matrices=False)


@job
def project(c):
    x, basis = torch.randn(c.pick(4, 3000), 768), torch.linalg.qr(torch.randn(768, 50)).Q
    return partial(headscope.project, x, basis, keep=False), lambda: x - x @ basis @ basis.T


@job
def principal_angles(c):
    def obvious():
        a, b = torch.linalg.qr(first).Q, torch.linalg.qr(second).Q
        return torch.linalg.svdvals(a.mT[:, None] @ b).acos()

    first, second = torch.randn(2, c.pick(1, 40), 768, 12)
    return partial(headscope.principal_angles, first, second), obvious


@job
def bema(c):
    def obvious():
        for average, weight in zip(averages, layer.parameters(), strict=True):
            average.lerp_(weight, 0.1)
        return [a + 0.3 * (w - s) for a, w, s in zip(averages, layer.parameters(), starts, strict=True)]

    layer = c.pick(torch.nn.Linear(64, 64), blocks(c.model))
    averages, starts = ([weight.detach().clone() for weight in layer.parameters()] for _ in range(2))
    return headscope.BEMA(layer, interval=1).update, obvious


# Files


@job
def load_model(c):
    name = c.model.name_or_path
    return partial(headscope.load_model, name), partial(transformers.AutoModelForCausalLM.from_pretrained, name)


@job
def save_and_load(c):
    folder, scores = tempfile.TemporaryDirectory(), headscope.score_heads(c.model, c.ids, per_token=c.large, **QUIET)
    tensors = {str(n): x.contiguous() for n, x in enumerate([*scores.values(), *scores.per_token.values()])}

    def ours():
        scores.save(path := Path(folder.name, "ours"))
        return headscope.load(path)

    def obvious():
        save_file(tensors, path := Path(folder.name, "obvious"))
        return {name: x.clone() for name, x in load_file(path).items()}

    return ours, obvious


@job
def save_safely_and_load(c):
    """Here the obvious code keeps all that the result holds, and a crash leaves it the old file or the new one."""
    folder, scores = tempfile.TemporaryDirectory(), headscope.score_heads(c.model, c.ids, per_token=c.large, **QUIET)

    def ours():
        scores.save(path := Path(folder.name, "ours"))
        return headscope.load(path)

    def obvious():
        save_file(tensors, partly := Path(folder.name, "partly"), {"info": json.dumps(scores.info)})
        with partly.open("rb+") as file:
            os.fsync(file)
        with safe_open(partly.replace(Path(folder.name, "obvious")), "pt") as file:
            return {name: x.clone() for name, x in file.get_tensors().items()}, json.loads(file.metadata()["info"])

    ours()
    tensors = {name: x.clone() for name, x in load_file(Path(folder.name, "ours")).items()}
    return ours, obvious


def text_file(c, suffix, write):
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "texts" + suffix)
    write(pandas.DataFrame({"id": 1, "text": [c.tokenizer.decode(c.ids[0])] * c.pick(20, 20000)}), path)
    return lambda: (folder, path)[1]  # keeps the folder alive


@job
def read_a_table(c):
    path = text_file(c, ".csv", partial(pandas.DataFrame.to_csv, index=False))
    return lambda: list(headscope.read_texts(path())), lambda: pandas.read_csv(path())["text"].tolist()


@job
def read_json_lines(c):
    path = text_file(c, ".jsonl", partial(pandas.DataFrame.to_json, orient="records", lines=True))
    obvious = lambda: [json.loads(line)["text"] for line in io.StringIO(path().read_text())]  # noqa: E731
    return lambda: list(headscope.read_texts(path())), obvious


@job
def windows(c):
    texts = [c.tokenizer.decode(c.ids[0])] * c.pick(20, 2000)

    def obvious():
        return torch.tensor([token for row in c.tokenizer(texts).input_ids for token in (*row, 50256)]).split(128)

    return lambda: list(headscope.Windows(c.model, texts, 128, tokenizer=c.tokenizer)), obvious
