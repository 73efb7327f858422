"""Each layer's output projection. Its input holds the heads' outputs side by side, which is where they are edited."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from headscope.core.devices import cpu_by_default
from headscope.models.structure import Anatomy

_PROJECTION = re.compile(r"(attn|attention)\w*\.(\w+\.)*(o_proj|out_proj|c_proj|dense|out_lin|o|wo)$", re.IGNORECASE)
_CROSS = re.compile(r"cross|encdec|encoder_attn", re.IGNORECASE)
_NOT_ATTENTION = re.compile(r"linear_attn|mamba|mlp")

HeadEdit = Callable[[int, Tensor], Tensor | None]  # (layer, outputs [B, T, heads, size]) -> new outputs, or None


def output_projections(anatomy: Anatomy) -> dict[int, nn.Module]:
    """By layer. A layer without attention has none."""
    found = anatomy.projections
    if found is None:
        found = {}
        for layer, block in enumerate(anatomy.blocks or ()):
            for name, module in block.named_modules():
                in_stack = bool(_CROSS.search(name)) == (anatomy.stack == "cross")
                if _PROJECTION.search(name) and in_stack and not _NOT_ATTENTION.search(name):
                    found.setdefault(layer, module)
            if layer in found and not _holds_plain_slices(block, found[layer], anatomy):
                raise ValueError(
                    f"cannot edit the heads of {anatomy.name}: layer {layer} does not project {anatomy.heads} heads "
                    "side by side"
                )
    if not found:
        raise ValueError(
            f"cannot edit the heads of {anatomy.name}: found no output projection of its own for each layer"
        )
    return found


def _holds_plain_slices(block: nn.Module, projection: nn.Module, anatomy: Anatomy) -> bool:
    """False where a layer has fewer heads than the config says, or combines them before it projects them."""
    if anatomy.config.model_type in ("diffllama", "convbert"):
        return False
    attention = next(module for module in block.modules() if any(child is projection for child in module.children()))
    size = getattr(attention, "v_head_dim", None) or getattr(attention, "head_dim", None)
    width = getattr(projection, "in_features", None)
    return not (size and width) or width == anatomy.heads * size


@contextmanager
def editing_heads(projections: Mapping[int, nn.Module], anatomy: Anatomy, edit: HeadEdit) -> Iterator[None]:
    """Passes the input of each given projection through `edit`."""
    heads, reached = anatomy.heads, set()

    @cpu_by_default
    def hook(layer: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        reached.add(layer)
        joined = args[0]
        if joined.dim() != 3 or joined.shape[2] % heads:
            raise ValueError(
                f"layer {layer} projects {list(joined.shape)}, which is not [batch, length, {heads} heads]"
            )
        edited = edit(layer, joined.unflatten(2, (heads, -1)))
        return None if edited is None else (edited.flatten(2), *args[1:])

    def check_reached(layer: int, *_: Any) -> None:
        if layer not in reached:
            raise ValueError(f"cannot edit the heads of {anatomy.name}: layer {layer} bypasses its output projection")

    with ExitStack() as stack:
        for layer, projection in projections.items():
            stack.enter_context(projection.register_forward_pre_hook(partial(hook, layer)))
            if anatomy.blocks is not None:
                block = anatomy.blocks[layer]
                stack.enter_context(block.register_forward_hook(partial(check_reached, layer), prepend=True))
        yield
