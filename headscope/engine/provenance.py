"""What produced a result."""

import sys
from typing import Any

import torch

from headscope.engine.fingerprint import fingerprint
from headscope.engine.forward import Runner
from headscope.engine.patching import EDITS
from headscope.version import __version__


def provenance(runner: Runner) -> dict[str, Any]:
    anatomy = runner.anatomy
    kind = anatomy.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    libraries = {name: str(sys.modules[name].__version__) for name in ("torch", "transformers") if name in sys.modules}
    return {
        "model": anatomy.name,
        "revision": getattr(anatomy.model, "headscope_revision", None),
        "weights": fingerprint(anatomy.model, anatomy.heads),
        "stack": anatomy.stack,
        "dtype": str(torch.get_autocast_dtype(kind) if autocast else anatomy.dtype).removeprefix("torch."),
        "edits": "; ".join(EDITS.get(anatomy.model, ())) or None,
        "device": str(anatomy.device),
        "backend": "+".join(sorted(runner.backends)),
        "eager_because": runner.eager_because,
        "versions": {"headscope": __version__, **libraries},
    }
