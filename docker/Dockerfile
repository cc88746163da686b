# `make images` builds the targets gpu, cpu and slim. docs/images.md describes them.
# They share a base, because all of Ray's nodes need the same release of Python.
ARG BASE=python:3.11.14-slim-bookworm

# These two stages only prepare files. COPY compares a file's content, so the layers of dependencies
# are kept until their own lists change.
FROM ${BASE} AS lists
COPY pyproject.toml docker/list_requirements.py /source/
RUN python /source/list_requirements.py /source/pyproject.toml /lists

FROM ${BASE} AS wheel
COPY --from=lists /lists/wheel.txt /
RUN pip install --no-cache-dir -r /wheel.txt
COPY . /source
RUN pip wheel --no-index --no-deps --no-build-isolation --wheel-dir /wheel /source

FROM ${BASE} AS base
# The base has no bytecode, and under a read-only root every process would compile it again.
RUN python -m compileall -q -x '/(tests?|site-packages)/' /usr/local/lib/python3*
# OpenShift assigns a UID that has no passwd entry and is in group 0. Python then takes the user's
# name and home from these variables.
RUN useradd --uid 1000 --user-group --create-home fma && chgrp 0 /home/fma && chmod 770 /home/fma
ENV HOME=/home/fma USER=fma
# Some clusters mount NVIDIA's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /opt/fma-ray

# The slim image runs requester and provider Pods. It has neither Ray nor torch.
FROM base AS slim
COPY constraints.txt ./
COPY --from=lists /lists/slim.txt ./
RUN pip install --no-cache-dir -c constraints.txt -r slim.txt
COPY --from=wheel /wheel ./
RUN pip install --no-cache-dir --no-index --no-deps *.whl
ENV NVIDIA_DRIVER_CAPABILITIES=utility
WORKDIR /home/fma
USER 1000:1000
CMD ["fma", "requester"]

FROM base AS ray
# This file and these variables stop Ray from calling the cloud metadata addresses, and from sending
# usage statistics.
RUN echo 'provider: {type: local}' > /home/fma/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere
CMD ["fma", "--help"]

# The cpu image runs the head, CPU workers and the chart's Jobs.
FROM ray AS cpu
# PyPI's torch needs gigabytes of CUDA even to be imported, so the CPU build comes from conda-forge.
# If PIP_EXTRA_INDEX_URL is set, it has to name an index with that build, and conda is left out.
ARG CONDA_CHANNEL=conda-forge
ARG PIP_EXTRA_INDEX_URL
COPY constraints.txt docker/constraints-conda.txt docker/install_torch.py ./
RUN [ -n "${PIP_EXTRA_INDEX_URL}" ] || { \
        pip install --no-cache-dir -c constraints.txt --target /tmp/rattler py-rattler \
        && PYTHONPATH=/tmp/rattler python install_torch.py "${CONDA_CHANNEL}" constraints-conda.txt /opt/conda \
        && rm -r /tmp/rattler; }
ENV PATH=/opt/conda/bin:${PATH}
# A login shell resets PATH, and KubeRay can be set to start Ray in one.
RUN echo 'PATH=/opt/conda/bin:$PATH' > /etc/profile.d/conda.sh
COPY docker/refuse_cuda.py ./
COPY --from=lists /lists/cpu.txt ./
RUN pip install --no-cache-dir -c constraints.txt -r cpu.txt && python refuse_cuda.py
COPY --from=wheel /wheel ./
RUN pip install --no-cache-dir --no-index --no-deps *.whl
WORKDIR /home/fma
USER 1000:1000

# The gpu image runs GPU workers. CUDA comes with the wheels, and the driver comes from the node.
FROM ray AS gpu
# vLLM needs a compiler, because it compiles kernels when an engine starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
COPY docker/constraints-gpu.txt ./
COPY --from=lists /lists/gpu.txt ./
RUN pip install --no-cache-dir -c constraints-gpu.txt -r gpu.txt
COPY --from=wheel /wheel ./
RUN pip install --no-cache-dir --no-index --no-deps *.whl
# NVIDIA_VISIBLE_DEVICES stays unset, so that a Pod sees only the GPUs that it is given.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /home/fma
USER 1000:1000
