# One gateway, CPU workers and Redis on one host. Add -f compose.cuda.yaml to run the worker on a GPU.
name: tokenwire

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  read_only: true
  tmpfs: [/tmp]

# The host's programs can reach every container, so the worker and Redis ask for a key too.
x-key: &key ${TOKENWIRE_ADMIN_KEY:?Set TOKENWIRE_ADMIN_KEY to a secret of your choice}

services:
  gateway:
    <<: *service
    build: { context: .., dockerfile: deploy/Dockerfile, target: gateway }
    command:
      - gateway
      - --port=8000
      - --worker=dns:worker:50051
      - --redis=redis://redis:6379
      - --weights-root=${WEIGHTS_ROOT:-/weights}
      - --checkpoint-dir=/checkpoints
    # Those without a value are passed on if they are set.
    environment:
      TOKENWIRE_API_KEY:
      TOKENWIRE_ADMIN_KEY: *key
      TOKENWIRE_WORKER_KEY: *key
      TOKENWIRE_REDIS_PASSWORD: *key
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      # For updates from a folder: the trainer's on the host, at the same path. Uploads need none.
      - ${WEIGHTS_ROOT:-weights}:${WEIGHTS_ROOT:-/weights}:ro
      - checkpoints:/checkpoints
    healthcheck:
      test: [CMD, node, -e, "fetch('http://127.0.0.1:8000/health').then((reply) => process.exit(reply.ok ? 0 : 1))"]
      interval: 10s
      start_period: 30m
    stop_grace_period: 75s
    depends_on: [worker, redis]

  worker:
    <<: *service
    build: { context: .., dockerfile: deploy/Dockerfile, target: gateway }
    command: [worker, --port=50051, --metrics-port=9090, --checkpoint-dir=/checkpoints]
    environment:
      TOKENWIRE_WORKER_KEY: *key
      TOKENWIRE_MODEL:
      TOKENWIRE_MAX_MODEL_LEN:
      TOKENWIRE_KV_MEMORY:
      HF_TOKEN:
    volumes: ["models:/models", "checkpoints:/checkpoints:ro"]
    stop_grace_period: 75s

  redis:
    <<: *service
    image: redis:7.4-alpine
    user: redis
    # Each write is on disk before it is acknowledged, so a crash loses no turn.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --requirepass, *key]
    volumes: ["redis:/data"]

volumes:
  models:
  weights:
  checkpoints:
  redis:
