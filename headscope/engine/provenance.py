"""What produced a result."""

import sys
from typing import Any

from headscope.engine.runner import Runner
from headscope.version import __version__


def provenance(runner: Runner) -> dict[str, Any]:
    anatomy = runner.anatomy
    libraries = {name: str(sys.modules[name].__version__) for name in ("torch", "transformers") if name in sys.modules}
    return {
        "model": anatomy.name,
        "revision": getattr(anatomy.model, "headscope_revision", None),
        "weights": runner.weights,
        "stack": anatomy.stack,
        "dtype": str(runner.arithmetic).removeprefix("torch."),
        "upcast_from": str(anatomy.dtype).removeprefix("torch.") if runner.route.upcast else None,
        "edits": "; ".join(runner.notes) or None,
        "device": str(anatomy.device),
        "backend": "+".join(sorted(runner.backends)),
        "eager_because": runner.finding.because,
        "versions": {"headscope": __version__, **libraries},
    }
