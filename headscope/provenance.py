"""What produced a result."""

import sys
from typing import Any

from headscope.models.forward import Runner
from headscope.version import __version__


def provenance(runner: Runner) -> dict[str, Any]:
    anatomy = runner.anatomy
    libraries = {name: str(sys.modules[name].__version__) for name in ("torch", "transformers") if name in sys.modules}
    return {
        "model": anatomy.name,
        "revision": getattr(anatomy.model, "headscope_revision", None),
        "stack": anatomy.stack,
        "dtype": str(anatomy.dtype).removeprefix("torch."),
        "device": str(anatomy.device),
        "backend": "+".join(sorted(runner.backends)),
        "eager_because": runner.eager_because,
        "versions": {"headscope": __version__, **libraries},
    }
