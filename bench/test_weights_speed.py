"""Weight circuits beside their peers: GPT-2's real weights, and random ones at Llama-3-8B's shapes."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformer_lens import FactoredMatrix
from transformer_lens.utilities.matrix import composition_scores as lens_composition_scores

import headscope
from headscope.weights import HeadWeights, batched_svd, composition_scores, head_weights, project

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_ROWS = {"q": 4096, "k": 1024, "v": 1024, "o": 4096}
GIGABYTE = 1e9


@pytest.fixture(scope="module", params=["gpt2", "llama-8b, 2 layers"])
def case(request):
    """Its name, headscope's weights, and the stacked W_Q, W_K, W_V and W_O that the peers start from."""
    if request.param == "gpt2":
        weights = head_weights(headscope.load_model("openai-community/gpt2"))
    else:
        torch.manual_seed(0)
        q, k, v, o = (torch.randn(2, rows // 128, 128, 4096) for rows in LLAMA_ROWS.values())
        weights = HeadWeights.from_tensors(q.mT, k.mT, v.mT, o)
    return request.param, weights, (weights.W_Q, weights.W_K, weights.W_V, weights.W_O)


def measure(benchmark, group, function, rounds):
    benchmark.group = group
    benchmark.pedantic(function, rounds=rounds, warmup_rounds=int(rounds > 1))


def svd_by_qr(left, right):
    (q_left, r_left), (q_right, r_right) = torch.linalg.qr(left), torch.linalg.qr(right.mT)
    u, s, vh = torch.linalg.svd(r_left @ r_right.mT)
    return q_left @ u, s, vh @ q_right.mT


@pytest.mark.parametrize("tool", ["headscope", "torch", "transformer_lens"])
def test_svd_of_all_ov_circuits(benchmark, case, tool):
    name, weights, (_, _, v, o) = case
    run = {
        "headscope": weights.ov.svd,
        "torch": lambda: svd_by_qr(v, o),
        "transformer_lens": lambda: FactoredMatrix(v, o).svd(),
    }[tool]
    measure(benchmark, f"SVD of all OV circuits: {name}", run, 7 if name == "gpt2" else 3)


@pytest.mark.parametrize("tool", ["headscope", "transformer_lens"])
def test_all_k_composition_scores(benchmark, case, tool):
    name, weights, (q, k, v, o) = case
    group = f"K-composition: {name}"
    if tool == "headscope":
        measure(benchmark, group, lambda: composition_scores(weights, "K", progress=False), 5)
    elif name == "gpt2":  # what all_composition_scores("K") runs; it takes 8 GB
        measure(benchmark, group, lambda: lens_composition_scores(FactoredMatrix(v, o), FactoredMatrix(k, q.mT)), 1)
    else:  # only the pairs that count, and 4 writers at a time: all at once would take 17 GB

        def run():
            readers = FactoredMatrix(k[1], q[1].mT)
            return [
                lens_composition_scores(FactoredMatrix(*pair), readers)
                for pair in zip(v[0].split(4), o[0].split(4), strict=True)
            ]

        measure(benchmark, group, run, 1)


SVD_SHAPES = [(1, 64, 64), (1, 768, 64), (12, 768, 64), (144, 64, 64), (4096, 8, 8), (32, 4096, 128), (4, 512, 512)]


@pytest.mark.parametrize("tool", ["headscope", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", SVD_SHAPES, ids=str)
def test_batched_svd(benchmark, shape, dtype, tool):
    matrices = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    run = batched_svd if tool == "headscope" else lambda each: torch.linalg.svd(each, full_matrices=False)
    measure(benchmark, f"SVD of {list(shape)}, {dtype}", lambda: run(matrices), 5 if shape[0] > 1 else 200)


@pytest.mark.parametrize("tool", ["headscope", "torch"])
@pytest.mark.parametrize("keep", [True, False], ids=["keep", "remove"])
@pytest.mark.parametrize(
    ("shape", "rank"), [((1, 4, 768), 50), ((1, 64, 768), 50), ((36, 64, 768), 50), ((32, 128, 4096), 200)], ids=str
)
def test_projection(benchmark, shape, rank, keep, tool):
    torch.manual_seed(0)
    rows, basis = torch.randn(shape), torch.linalg.qr(torch.randn(shape[-1], rank)).Q.contiguous()

    def by_matmuls():
        inside = rows @ basis @ basis.T
        return inside if keep else rows - inside

    run = by_matmuls if tool == "torch" else lambda: project(rows, basis, keep=keep)
    measure(benchmark, f"projection of {list(shape)}, keep={keep}", run, 7 if rank > 50 else 300)


def peak_memory(setup, work):
    """The peak resident bytes of a fresh process: after the setup, and after the work."""
    peak = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    script = "\n".join(["from headscope.weights import *", setup, peak, work, peak])
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    return [int(kilobytes) * 1024 for kilobytes in output.split()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_of_gpt2_composition(record_property):
    before, after = peak_memory("w = head_weights('openai-community/gpt2')", "composition_scores(w, 'K')")
    record_property("gigabytes", (after - before) / GIGABYTE)
    assert after - before < 0.5 * GIGABYTE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_at_llama_8b_shapes(tmp_path, record_property):
    """All 32 layers, from bfloat16 shards: 5.4 GB if held as float32."""
    layers, files = 32, {}
    transformers.LlamaConfig(**LLAMA, num_hidden_layers=layers).save_pretrained(tmp_path)
    for layer in range(layers):
        names = {f"model.layers.{layer}.self_attn.{part}_proj.weight": rows for part, rows in LLAMA_ROWS.items()}
        tensors = {name: torch.rand(rows, 4096, dtype=torch.bfloat16) - 0.5 for name, rows in names.items()}
        save_file(tensors, tmp_path / f"{layer}.safetensors")
        files.update(dict.fromkeys(names, f"{layer}.safetensors"))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    work = "composition_scores(w, 'K', readers=[(31, h) for h in range(32)]); diagonal_scores(w, readers=['31.0'])"
    _, peak = peak_memory(f"w = head_weights({str(tmp_path)!r})", f"{work}; w.ov.svd(rank=10)")
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    record_property("gigabytes", peak / GIGABYTE)
    assert peak < 4 * GIGABYTE
