# Moves the worker of compose.yaml to one GPU.
services:
  worker:
    build: { target: cuda-worker }
    environment: [TOKENWIRE_DEVICE=cuda]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
