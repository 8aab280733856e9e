# syntax=docker/dockerfile:1
# An image that serves one model, compiled for one kind of card. docs/deployment.md explains it.
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct

FROM rust:1.95-bookworm AS build
# Ingot fetches NVRTC with pip.
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
COPY . /source
RUN cargo install --locked --path /source --root /usr/local
ARG MODEL
ARG TARGET=sm_90
ARG COMPILE_FLAGS=
RUN --mount=type=secret,id=HF_TOKEN,env=HF_TOKEN \
    ingot compile "$MODEL" --target "$TARGET" $COMPILE_FLAGS -o /model.ingot

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -r /var/lib/apt/lists/* && install --directory --owner 65532 /cache
COPY --from=build /usr/local/bin/ingot /usr/local/bin/ingot
COPY --from=build /model.ingot /model.ingot
ARG MODEL
ENV MODEL=$MODEL HF_HOME=/cache INGOT_CACHE_DIR=/cache/ingot NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532
EXPOSE 8000
ENTRYPOINT ["sh", "-c", "exec ingot serve /model.ingot --host 0.0.0.0 --served-model-name \"$MODEL\" \"$@\"", "ingot"]
