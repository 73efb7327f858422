"""The residual stream: finding a model's blocks, and reading or changing what they hand on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from headscope.core.devices import cpu_by_default
from headscope.engine.forward import MODEL_LOCK, StopPass
from headscope.models.loading import ModelLike, as_model
from headscope.models.structure import Anatomy, describe_transformers_model, is_transformers_model, unwrap

StreamEdit = Callable[[int, Tensor], Tensor | None]  # (layer, its output [B, T, d]) -> a new output, or None


def block_anatomy(model: ModelLike, blocks: Iterable[nn.Module] | None = None, stack: str | None = None) -> Anatomy:
    """An anatomy that has blocks. A user's own module is not run, so it need take no ids and have no attention."""
    module = unwrap(as_model(model))
    if is_transformers_model(module):
        if blocks is not None:
            raise ValueError(f"blocks= is for your own modules; those of {type(module).__name__} are known")
        anatomy = describe_transformers_model(module, stack)
        if anatomy.blocks is None:
            raise ValueError(f"{anatomy.name} has no list with a block for each layer")
        return anatomy
    if stack is not None:
        raise ValueError("stack= is for transformers' encoder-decoders")
    listed = nn.ModuleList(_largest_list(module) if blocks is None else blocks)
    if not listed or not set(listed) <= set(module.modules()) or len(set(listed)) < len(listed):
        raise ValueError(f"blocks must be one or more distinct modules of this {type(module).__name__}")
    sizes = [table.num_embeddings for table in module.modules() if isinstance(table, nn.Embedding)]
    vocabulary = max(sizes, default=None)  # an upper bound, since one table may hold positions
    return Anatomy(module, module, listed, None, len(listed), 0, vocabulary, None, equal_lengths=True)


def _largest_list(model: nn.Module) -> Any:
    lists = [
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(set(map(type, module))) == 1)
    ]
    if not lists:
        raise ValueError(f"found no list of blocks in {type(model).__name__}; pass blocks=, its layers in order")
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))


@contextmanager
def editing_stream(anatomy: Anatomy, layers: Iterable[int], edit: StreamEdit, *, first: bool = False) -> Iterator[None]:
    """Passes the output of each of these blocks through `edit`; with `first`, before any other hook sees it."""

    @cpu_by_default
    def hook(layer: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        stream = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(stream, Tensor) or stream.dim() != 3:
            got = list(stream.shape) if isinstance(stream, Tensor) else f"a {type(stream).__name__}"
            raise ValueError(f"block {layer} of {anatomy.name} returns {got}, not [batch, length, width]")
        edited = edit(layer, stream)
        return edited if edited is None or output is stream else type(output)((edited, *output[1:]))

    assert anatomy.blocks is not None
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(anatomy.blocks[layer].register_forward_hook(partial(hook, layer), prepend=first))
        yield


def read_stream(
    anatomy: Anatomy,
    layers: Iterable[int],
    shape: tuple[int, ...],
    read: Callable[[int, Tensor], None],
    run: Callable[[], Any],
) -> None:
    """Shows `read` these blocks' outputs in a pass over tokens of this `shape`. The pass ends once all are read."""
    unread = set(layers)

    def show(layer: int, stream: Tensor) -> None:
        if stream.shape[:2] != shape:
            raise ValueError(
                f"block {layer} returns {list(stream.shape)} for {list(shape)} tokens; batch must be first"
            )
        read(layer, stream)
        unread.discard(layer)
        if not unread:
            raise StopPass

    with MODEL_LOCK, editing_stream(anatomy, set(unread), show):
        run()
    if unread:
        raise ValueError(f"{anatomy.name} never called its block {min(unread)}")
