# From the repository's root: docker build -f docker/Dockerfile [--build-arg VARIANT=cuda] -t onnstream .
ARG VARIANT=cpu

FROM python:3.11-slim-bookworm AS base
# With the system's OpenMP library, Numba shares torch's threads. Without it, Numba starts a second pool.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS base-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

# PyPI's torch brings the CUDA libraries, and the container runtime brings the driver.
FROM base AS base-cuda
# GKE mounts the driver here, and does not add it to the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Triton compiles its kernel launchers at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# hadolint ignore=DL3006
FROM base-${VARIANT} AS build
WORKDIR /src
COPY constraints.txt ./
# Only torch comes from its own index, which may lack the pinned versions of its dependencies.
RUN python -m venv /opt/onnstream \
    && /opt/onnstream/bin/pip install --no-cache-dir --no-deps -c constraints.txt \
        ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md ./
COPY onnstream onnstream
COPY model model
COPY stream stream
COPY service service
RUN /opt/onnstream/bin/pip install --no-cache-dir -c constraints.txt ".[avro,protobuf,s3]"

# hadolint ignore=DL3006
FROM base-${VARIANT}
RUN useradd --uid 10001 --no-create-home onnstream && install -d -o onnstream /data
COPY --from=build /opt/onnstream /opt/onnstream
# Compiled kernels are cached under HOME, which has to be writable on a read-only root.
ENV PATH=/opt/onnstream/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 8000 8001
ENTRYPOINT ["onnstream"]
CMD ["--help"]
