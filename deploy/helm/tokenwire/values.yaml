# A Hugging Face model ID, or a folder on the model volume, which is mounted at /models.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A Hub model's branch, tag or commit. Empty is main.
revision: ""
# More models behind the same gateways, by name. Each has workers of its own, with the settings of `worker` and `engine`
# unless it overrides them. For example: teacher: { model: Qwen/Qwen3-8B, revision: main, worker: { replicas: 1 } }
extraModels: {}

imagePullSecrets: []
# Listen on IPv6 as well as IPv4. Pods that have only an IPv6 address need it, and kernels without IPv6 refuse it.
ipv6: false
# The user must be able to read the files that the trainer writes, and to write to the checkpoint and model volumes.
# Most shared volumes ignore fsGroup: give their owner as runAsUser, or their group in supplementalGroups.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  supplementalGroups: []
  seccompProfile: { type: RuntimeDefault }

gateway:
  image:
    repository: "" # required
    tag: "" # the chart's appVersion if empty
  # A Secret whose keys become variables: TOKENWIRE_API_KEY, TOKENWIRE_ADMIN_KEY, and for an external Redis
  # TOKENWIRE_REDIS_PASSWORD. Control routes, such as weight updates and reading sessions, stay closed
  # without the admin key or --open-control-routes in `args`.
  secret: ""
  # More flags, such as --served-model-name=policy.
  args: []
  env: []
  # Used while autoscaling is off.
  replicas: 2
  autoscaling: { enabled: true, minReplicas: 2, maxReplicas: 8, targetCpuPercent: 60 }
  service: { type: ClusterIP, port: 8000, annotations: {} }
  # How long running requests may go on after SIGTERM. Set it above your longest rollout.
  drainSeconds: 600
  # A gateway sizes its heap and its budget for bodies from the limit, so keep the request equal to it. It needs 1Gi or more.
  resources:
    requests: { cpu: "1", memory: 2Gi }
    limits: { memory: 2Gi }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

worker:
  image:
    repository: "" # required, unless there is an engine
    tag: ""
  # A Secret whose keys become variables, such as HF_TOKEN.
  secret: ""
  # More flags, such as --max-model-len=16384.
  args: []
  env: []
  replicas: 2
  # `cuda` asks for one nvidia.com/gpu. For `cpu`, use the gateway's image.
  device: cuda
  # A claim that every worker can mount, for the Hub cache or a model folder. Without one, each pod downloads the model.
  modelClaim: ""
  # How long a worker may take to download and load the model.
  startupSeconds: 1800
  # How long a new worker must stay ready before an update takes the next. It has to cover the time until a gateway finds
  # the worker in DNS and tells it of newer weights, and with grpcTlsSecret also the time to load them.
  minReadySeconds: 60
  # How long sequences that no other worker can take may go on after SIGTERM.
  drainSeconds: 60
  # Loading, an update and sleep each hold the checkpoint in host memory, beside 2 GiB. This fits 8B parameters. For
  # updates during sleep, count the checkpoint twice. With `device: cpu`, a limit that is left out equals its request.
  resources:
    requests: { cpu: "2", memory: 18Gi }
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  affinity: {}
  volumes: []
  volumeMounts: []

# With a name, each worker's pod runs the model on that engine. The worker then uses the gateway's image, and ignores
# `worker.device` and `worker.resources`. `worker.secret` and `worker.volumeMounts` apply to the engine too.
engine:
  name: "" # vllm or sglang
  # It must have `vllm` or `sglang`, and `python3`, on its PATH.
  image: ""
  # Also the tensor-parallel size, unless `args` give another. 0 runs on the CPU.
  gpus: 1
  # More of the engine's own flags, such as --max-model-len=16384.
  args: []
  env: []
  # Sleep keeps the weights in host memory, and what is used of `sharedMemory` counts too. This fits 8B parameters.
  resources:
    requests: { cpu: "4", memory: 40Gi }
  # The size of /dev/shm, through which the engine's processes talk.
  sharedMemory: 16Gi
  workerResources:
    requests: { cpu: "1", memory: 2Gi }

# Trainers upload their weights, which needs neither claim. Each must be mountable from every node.
weights:
  # For updates from a folder: the volume that the trainer saves to, and the path at which the trainer sees it.
  trainerClaim: ""
  trainerPath: /weights
  # One copy of each update for all pods, which outlives them. Without it each pod keeps its own on its node's disk.
  checkpointClaim: ""

lora:
  enabled: false
  # The most that are on the device at once, and the highest rank.
  maxLoras: 8
  maxRank: 64
  # Those to load at start-up, as NAME: PATH on the trainer's volume.
  modules: {}

redis:
  # An external Redis. If empty, the chart runs one.
  url: ""
  bundled:
    image: redis:7.4-alpine
    # The size of its volume. If empty, sessions are lost when its pod is replaced.
    storage: 8Gi
    storageClassName: ""
    # Leave room above the gateway's --store-total-mib.
    resources:
      requests: { cpu: 250m, memory: 1Gi }
      limits: { memory: 3Gi }

# A Secret with `worker-key` and `redis-password`, which gateways show to workers and to the bundled Redis. If empty, the
# chart makes one. Name your own if you deploy from `helm template`, as Argo CD does, or each run would draw new values.
internalSecret: ""

# A Secret with tls.crt, tls.key and ca.crt turns on mutual TLS between gateways and workers. The certificate must be
# good for both server and client authentication, and name the workers' Service: RELEASE-worker.NAMESPACE.svc.
grpcTlsSecret: ""

networkPolicy:
  enabled: true
  # Peers that may reach the gateways, and the workers' metrics. Empty allows any.
  clients: []
  scrapers: []
  # Peers that may reach every port of the workers' pods, as a trainer that broadcasts over NCCL must. Empty allows none.
  trainers: []
