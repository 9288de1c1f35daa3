#!/bin/sh
# Build a copy of Kaggle's Python environment, then run a bundle's kernel and the tests in it.
# Usage: benchmarks/replica.sh 3.12|3.13    (needs micromamba, and `python` with kagglekit installed)
set -eu
cd "$(dirname "$0")/.."
case "$1" in
  3.13) pinned_packages="torch==2.11.0 torchvision==0.26.0 timm==1.0.30 numpy==2.1.3 soundfile==0.14.0 soxr==1.1.0 numba==0.61.2" ;;
  3.12) pinned_packages="torch==2.10.0 torchvision==0.25.0 timm==1.0.26 numpy==2.0.2 soundfile==0.13.1 soxr==1.0.0 numba==0.60.0" ;;
  *) echo "Choose 3.12 or 3.13." >&2; exit 2 ;;
esac
pinned_packages="$pinned_packages transformers==5.15.0"
prefix="${KAGGLEKIT_WORK:-${TMPDIR:-/tmp}/kagglekit-benchmarks}/replica-$1"
# The marker holds the pins, so a replica of other versions is rebuilt.
if [ "$(cat "$prefix/ready" 2>/dev/null)" != "$pinned_packages" ]; then
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge --override-channels "python=$1" pip
  # shellcheck disable=SC2086
  "$prefix/bin/python" -m pip install --quiet $pinned_packages pandas==2.3.3 scikit-learn==1.6.1 librosa==0.11.0 \
    scipy==1.16.3 onnx matplotlib PyYAML pytest nbclient ipykernel psutil
  echo "$pinned_packages" > "$prefix/ready"
fi
[ "${2:-}" = build ] && exit
python benchmarks/offline.py "$prefix/bin/python"
PATH="$prefix/bin:$PATH" PYTHONPATH="$PWD" "$prefix/bin/python" -m pytest -q
