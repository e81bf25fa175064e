# Two images, built from the repository's root with --target gateway or --target cuda-worker.
ARG NODE_IMAGE=node:22-bookworm-slim
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${NODE_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /app
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY . .
RUN npm run build && npm prune --omit=dev --ignore-scripts \
    && rm -r node_modules/onnxruntime-node/bin/*/darwin node_modules/onnxruntime-node/bin/*/win32
# The images have no compiler, so they carry the CPU's operators for every processor of their architecture.
RUN node dist/worker/devices/cpu/build-all.js /app/operators

# Python only unpacks Microsoft's CUDA build of onnxruntime and NVIDIA's libraries. Neither image contains it.
FROM ${PYTHON_IMAGE} AS cuda-libraries
RUN pip install --no-cache-dir --target /opt/ort 'onnxruntime-gpu[cuda,cudnn]==1.31.1' \
    nvidia-cublas==13.11.0.59 nvidia-cuda-nvrtc==13.5.79 nvidia-cuda-runtime==13.5.76 nvidia-cudnn-cu13==9.29.0.40 \
    nvidia-cufft==12.5.0.65 nvidia-curand==10.4.5.76 nvidia-nvjitlink==13.5.79

FROM ${NODE_IMAGE} AS base
# Process 1 is immune to its own SIGKILL, which is how a worker with a stuck engine ends. So tini takes that place.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && install -d -o 1000 -g 1000 /models /checkpoints \
    && ln -s /app/dist/cli/main.js /usr/local/bin/tokenwire
ENV NODE_ENV=production HF_HOME=/models TOKENWIRE_HOST=0.0.0.0 TOKENWIRE_OPERATOR_CACHE=/app/operators
USER 1000:1000
ENTRYPOINT ["tini", "--", "tokenwire"]

FROM scratch AS package
COPY --from=build /app/node_modules /app/node_modules
COPY --from=build /app/package.json /app/LICENSE /app/
COPY --from=build /app/proto/tokenwire /app/proto/tokenwire
COPY --from=build /app/dist /app/dist
COPY --from=build /app/operators /app/operators

FROM base AS cuda-worker
COPY --from=cuda-libraries /opt/ort /opt/ort
COPY --from=package /app /app
ENV LD_LIBRARY_PATH=/opt/ort/nvidia/cu13/lib:/opt/ort/nvidia/cudnn/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TOKENWIRE_ORT_LIBRARY=/opt/ort/onnxruntime/capi/libonnxruntime.so.1.31.1
EXPOSE 50051
CMD ["worker", "--device=cuda", "--port=50051"]

# This image also runs a worker on the CPU.
FROM base AS gateway
COPY --from=package /app /app
EXPOSE 8000
CMD ["gateway"]
