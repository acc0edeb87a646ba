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

# Listed apart, so that only a change of the dependencies installs them again.
FROM base AS requirements
COPY pyproject.toml docker/requirements.py /src/
RUN python /src/requirements.py /src/pyproject.toml avro onnx protobuf s3 > /src/requirements.txt

# hadolint ignore=DL3006
FROM base-${VARIANT} AS dependencies
ENV PATH=/opt/onnstream/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
COPY --from=requirements /src/requirements.txt ./
# Only torch comes from its own index, which may lack the pinned versions of its dependencies.
# hadolint ignore=DL3013
RUN python -m venv /opt/onnstream \
    && pip install --no-cache-dir --no-deps -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt

FROM dependencies AS package
COPY pyproject.toml README.md ./
COPY onnstream onnstream
COPY model model
COPY stream stream
COPY service service
RUN pip install --no-cache-dir --no-deps --no-warn-script-location --root /package .

FROM dependencies AS installed
# Python's image comes without the standard library's bytecode, which user 10001 could not save.
RUN useradd --uid 10001 --no-create-home onnstream && install -d -o onnstream /data \
    && python -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"
COPY --from=package /package /

# The rehearsal learns from noida-db, the demo's broker, which stays in this stage.
FROM installed AS kernels
COPY docker/kernels docker/kernels
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c constraints.txt noida-db && python -m docker.kernels.precompile /kernels

FROM installed
COPY --from=kernels /kernels /opt/onnstream/kernels
# Other kernels are cached under HOME, which has to be writable on a read-only root.
ENV ONNSTREAM_PRECOMPILED_KERNELS=/opt/onnstream/kernels HOME=/tmp PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 8000 8001
ENTRYPOINT ["onnstream"]
CMD ["--help"]
