"""The tokens that a head's output promotes: its direct logits, centred, as in `direct_logit_attribution`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.batches.layout import Layout
from headscope.core.transfers import to_device
from headscope.engine.classifiers import classifier_of
from headscope.engine.edits import Edit, StopPass
from headscope.engine.fingerprint import checksum
from headscope.engine.logit_path import _FINAL, LogitPath, Written
from headscope.engine.runner import Runner
from headscope.models.formulas import Norm
from headscope.models.weight_reader import VOCABULARY_BLOCK
from headscope.scores.places import PROMOTED
from headscope_kernels.linalg import without_autocast
from headscope_kernels.linear import linear

_GROUP = 64  # of neighbouring logits, whose maximum is found much faster than their best few


@dataclass(eq=False)
class Promoter:
    """It holds the model's own W_O and W_U, and nothing else of the model, which can therefore be freed."""

    projections: dict[int, Tensor]  # W_O [d, heads * size], by layer, as are the next
    heads: dict[int, int]
    factors: dict[int, float]
    norms: dict[int, Norm]  # any after attention, and the final one
    unembedding: list[Tensor]  # in the order in which they apply
    checksum: int | None = None  # of those weights, when the outputs were kept

    def identify(self, vouched: int | None = None) -> int | None:
        return checksum(self, [*self.projections.values(), *self.unembedding], max(self.heads.values()), vouched)

    @property
    def is_stale(self) -> bool:
        """Whether the weights have been changed in place since, as by training."""
        return self.identify() != self.checksum

    @property
    def head_size(self) -> int:
        return max(weight.shape[1] // self.heads[layer] for layer, weight in self.projections.items())

    @without_autocast()
    def best_tokens(self, layers: Tensor, heads: Tensor, outputs: Tensor, tokens: int | None) -> tuple[Tensor, Tensor]:
        """The ids and logits [n, PROMOTED] for outputs [n, size], among the first `tokens` ids."""
        *maps, table = self.unembedding
        states = self._normed(self._written(layers, heads, outputs), _FINAL)
        for weight in maps:
            states = linear(states, self._float(weight))
        total, ids, logits = torch.zeros_like(states[:, 0]), [], []
        for first in range(0, len(table), VOCABULARY_BLOCK):
            block = linear(states, self._float(table[first : first + VOCABULARY_BLOCK]))
            total += block.sum(1)
            if tokens is None or first < tokens:
                values, index = _largest(block[:, : tokens and tokens - first])
                logits.append(values)
                ids.append(index + first)
        values, index = torch.cat(logits, 1).topk(PROMOTED)
        return torch.cat(ids, 1).gather(1, index).int().cpu(), (values - total[:, None] / len(table)).cpu()

    def _written(self, layers: Tensor, heads: Tensor, outputs: Tensor) -> Tensor:
        """[n, d]. The outputs carry the norms' scales already."""
        device = self.unembedding[-1].device
        written = torch.empty(len(outputs), len(self.norms[_FINAL].gain), dtype=torch.float32, device=device)
        for layer in layers.unique().tolist():
            rows = self._float(self.projections[layer]).T.unflatten(0, (self.heads[layer], -1))
            for head in heads[layers == layer].unique().tolist():
                [own] = torch.where((layers == layer) & (heads == head))
                added = self._float(outputs[own, : rows.shape[1]]) @ rows[head]
                written[to_device(own, device)] = self._normed(added, layer) * self.factors[layer]
        return written

    def _normed(self, x: Tensor, layer: int) -> Tensor:
        return self.norms[layer].centre(x) * self._float(self.norms[layer].gain) if layer in self.norms else x

    def _float(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.unembedding[-1].device).float()


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`topk`. The best few lie in the groups with the best maxima."""
    if padding := max(-logits.shape[1] % _GROUP, PROMOTED * _GROUP - logits.shape[1]):
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    groups = logits.unflatten(1, (-1, _GROUP)).amax(2).topk(PROMOTED).indices
    index = (groups[..., None] * _GROUP + torch.arange(_GROUP, device=logits.device)).flatten(1)
    values, among = logits.gather(1, index).topk(PROMOTED)
    return values, index.gather(1, among)


class DirectPath(LogitPath):
    """Reads the heads' outputs and the norms' scales as a pass goes by, and keeps no output itself."""

    def promoter(self, layers: Iterable[int]) -> Promoter:
        path, own = self._path, [layer for layer in layers if layer in self._runner.heads]
        promoter = Promoter(
            {layer: self._weight(*path.outputs[layer]) for layer in own},
            dict(self._runner.heads),
            path.factors,
            {layer: norm for layer, (_, norm) in path.norms.items()},
            [self._weight(*each) for each in path.unembedding],
        )
        known = self._runner.remember(f"checksum of layers {own} in {self._runner.weights}", promoter.identify)
        promoter.checksum = promoter.identify(known)
        return promoter

    def edits(self, layers: Iterable[int], keep: Callable[[int, Tensor], None], written: Written) -> list[Edit]:
        """`keep` is shown each layer's z [b, t, heads, size], and `written` gets the scales. They end the pass."""
        path, started = self._path, set[int]()

        def show(layer: int, z: Tensor, layout: Layout) -> None:
            started.add(layer)
            keep(layer, z.reshape(*layout.positions.shape, self._runner.heads[layer], -1))

        def keep_scale(layer: int, stream: Tensor, layout: Layout) -> None:
            if started:  # the final norm may serve for the embeddings too
                scale = path.norms[layer][1].inverse_scale(stream.float())
                written.inverse_scales[layer] = scale.reshape(len(layout.positions), -1)
                if layer == _FINAL:
                    raise StopPass

        wanted, edits = {*layers, _FINAL}, []
        for named, change in ((path.outputs, show), (path.norms, keep_scale)):
            modules = {layer: self._module(name) for layer, (name, _) in named.items() if layer in wanted}
            edits.append(Edit(self._anatomy, modules, True, change, after_hooks=True))
        return edits


def direct_path(runner: Runner, layers: list[int]) -> tuple[DirectPath, Promoter] | str:
    """Or the reason why this model has none that leads to tokens."""
    anatomy = runner.anatomy
    if anatomy.config is None:
        return f"{anatomy.name} is not a transformers model, so its unembedding is not known"
    if not anatomy.generates or classifier_of(runner):
        return f"{anatomy.title} gives no logits of tokens"
    try:
        path = DirectPath(runner)
        return path, path.promoter(layers)
    except ValueError as error:
        return str(error).removesuffix("; use attribute_heads")
