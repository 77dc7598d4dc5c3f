# The native binary for every supported GPU. With the single argument `train` it follows
# SageMaker's container contract (docs/sagemaker.md); otherwise it takes any native command.
ARG CUDA_VERSION=12.9.1

FROM nvidia/cuda:${CUDA_VERSION}-cudnn-devel-ubuntu24.04 AS build
COPY scripts/packages.txt /tmp/packages.txt
RUN apt-get update \
    && xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends python3-pip
COPY . /source
RUN /source/scripts/fetch-cudnn-frontend.sh /build
ARG CUDA_ARCHS=release
RUN cmake -S /source -B /build -G Ninja -DSTOKER_TESTS=OFF -DSTOKER_CUDA_ARCHS="${CUDA_ARCHS}" \
    && cmake --build /build --target stoker
# The packages that own the libraries it links; OpenBLAS is loaded only when needed.
RUN ldd /build/stoker | awk '$3 ~ /^\/(usr\/)?lib\// { print $3 }' | xargs realpath \
    | xargs dpkg-query --search | cut -d: -f1 | sort -u > /build/runtime-packages.txt

FROM nvidia/cuda:${CUDA_VERSION}-cudnn-runtime-ubuntu24.04
ARG CUDA_VERSION
COPY --from=build /build/runtime-packages.txt /tmp/packages.txt
RUN apt-get update \
    && xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends --no-upgrade \
       libopenblas0-openmp "cuda-nvrtc-$(echo "${CUDA_VERSION}" | cut -d. -f1,2 | tr . -)" \
    && rm -rf /var/lib/apt/lists/* /tmp/packages.txt
COPY --from=build /build/stoker /usr/local/bin/stoker
# Kernels are compiled when a job starts, so an image that cannot do that must not be built.
RUN stoker doctor | grep '^NVRTC .* compiles '
# No shell in between, so that SIGTERM reaches the trainer and it saves.
ENTRYPOINT ["stoker"]
