#!/usr/bin/env bash
# On a machine with a GPU: builds the package, then checks and times it for half an hour at most, with no network.
#
#   bench/gpu.sh              every stage
#   bench/gpu.sh op model     some of them; any one ends within 10 minutes. See gpu.py for the stages and options.
#
# The dependencies, scikit-build-core, pybind11, pytest, pytest-xdist and hypothesis must be installed.
# The build is kept in build/gpu until the sources change. With BUILD=0 it uses the headscope that Python finds.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if [[ ${BUILD:-1} != 0 ]]; then
  site=$PWD/build/gpu
  sources=$(find CMakeLists.txt pyproject.toml csrc headscope kernels -type f ! -name '*.pyc' ! -name '*.so' -print0 |
    sort -z | xargs -0 cat | cksum)
  if [[ $(cat "$site/sources" 2>/dev/null) != "$sources" ]]; then
    rm -rf "$site"
    timeout 170 "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" .
    echo "$sources" >"$site/sources"
  fi
  export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
fi
exec "$python" bench/gpu.py "$@"
