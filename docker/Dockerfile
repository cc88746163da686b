# Build from the repository's root: docker build -f docker/Dockerfile --target gpu|cpu|slim .
# The three images share a base, because all of Ray's nodes need the same release of Python.
# None of them has llama-server. docs/gguf.md shows how to add it.
ARG BASE=python:3.11.14-slim-bookworm

FROM ${BASE} AS source
COPY . /source

FROM ${BASE} AS base
# There is no virtual environment, because KubeRay starts Ray in a login shell, which resets PATH.
ARG PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 1000 --user-group --create-home fma
# Some clusters mount NVIDIA's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# The slim image runs requester and provider Pods. It has neither Ray nor torch.
FROM base AS slim
RUN --mount=from=source,source=/source,target=/source,rw cd /source && sh docker/install.sh slim
ENV NVIDIA_DRIVER_CAPABILITIES=utility
USER 1000:1000
CMD ["fma", "requester"]

FROM base AS ray
# This file and these variables stop Ray from calling the cloud metadata addresses, and from sending
# usage statistics.
RUN echo 'provider: {type: local}' > /home/fma/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere
WORKDIR /home/fma
CMD ["fma", "--help"]

# The cpu image runs the head, the gateways and CPU workers.
FROM ray AS cpu
# Set this to an index with torch's CPU build. Otherwise the image gets gigabytes of unused CUDA.
ARG PIP_EXTRA_INDEX_URL
RUN --mount=from=source,source=/source,target=/source,rw cd /source && sh docker/install.sh cpu
USER 1000:1000

# The gpu image runs GPU workers. CUDA comes with the wheels, and the driver comes from the node.
FROM ray AS gpu
# vLLM needs a compiler, because it compiles kernels when an engine starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=source,source=/source,target=/source,rw cd /source && sh docker/install.sh gpu
# NVIDIA_VISIBLE_DEVICES stays unset, so that a Pod sees only the GPUs that it is given.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
