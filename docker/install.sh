#!/bin/sh
# Installs the Python packages of one image. Run it from the repository's root.
set -eu

case "${1-}" in
    gpu) python -m pip install -c docker/constraints-gpu.txt '.[vllm,kubernetes]' ;;
    cpu) python -m pip install -c constraints.txt '.[kubernetes]' ;;
    slim) # `fma requester` and `fma provider` import only these two packages.
        python -m pip install -c constraints.txt aiohttp nvidia-ml-py
        python -m pip install --no-deps .
        ;;
    *) echo "Usage: $0 gpu|cpu|slim" >&2; exit 2 ;;
esac
