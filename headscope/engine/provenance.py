"""What produced a result."""

import sys
from typing import Any

from headscope.engine.fingerprint import fingerprint
from headscope.engine.runner import Runner
from headscope.version import __version__


def provenance(runner: Runner) -> dict[str, Any]:
    anatomy, upcast = runner.anatomy, runner.finding.route.upcast
    dtype = str(anatomy.arithmetic).removeprefix("torch.")
    libraries = {name: str(sys.modules[name].__version__) for name in ("torch", "transformers") if name in sys.modules}
    return {
        "model": anatomy.name,
        "revision": getattr(anatomy.model, "headscope_revision", None),
        "weights": fingerprint(anatomy.model, anatomy.heads),
        "stack": anatomy.stack,
        "dtype": "float32" if upcast else dtype,
        "upcast_from": dtype if upcast else None,
        "edits": "; ".join(runner.notes) or None,
        "device": str(anatomy.device),
        "backend": "+".join(sorted(runner.backends)),
        "eager_because": runner.finding.because,
        "versions": {"headscope": __version__, **libraries},
    }
