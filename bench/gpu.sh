#!/usr/bin/env bash
# On a machine with a GPU: builds the package, runs the GPU tests, and prints one table of timings, within 10 minutes.
# It needs no network: the dependencies, scikit-build-core, pybind11, pytest, pytest-xdist and hypothesis must be installed.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

timeout 90 "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" .
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

status=0
# Most of the tests' time goes to compiling kernels, which several processes can share.
OMP_NUM_THREADS=2 timeout 270 "$python" -m pytest -q -m gpu -n 8 --tb=short $(grep -lE 'mark\.gpu|from routes' -r tests) || status=$?
timeout 230 "$python" bench/gpu.py "$@" || status=$?
exit "$status"
