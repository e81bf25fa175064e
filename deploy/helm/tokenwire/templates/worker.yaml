{{- include "tokenwire.workers" . }}
{{- range $name, $own := .Values.extraModels }}
{{- $values := mergeOverwrite (deepCopy (omit $.Values "revision")) (deepCopy $own) }}
---
{{- include "tokenwire.workers" (dict "Values" $values "Pool" $name "Release" $.Release "Chart" $.Chart "Capabilities" $.Capabilities) }}
{{- end }}

{{- /* One model's workers. */}}
{{- define "tokenwire.workers" }}
{{- $self := list . "worker" }}
{{- $values := .Values.worker }}
{{- /* A worker on the CPU sizes itself from its limits, and without any would take the whole node for its own. */}}
{{- $limits := eq $values.device "cuda" | ternary (dict "nvidia.com/gpu" 1) (deepCopy ($values.resources.requests | default (dict))) }}
{{- $resources := mergeOverwrite (dict "limits" $limits) $values.resources }}
{{- $engine := .Values.engine }}
{{- if and $engine.name (semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail "engine.name needs Kubernetes 1.29 or later, for sidecar containers." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    # An update needs no spare GPU.
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
  minReadySeconds: {{ int $values.minReadySeconds }}
  progressDeadlineSeconds: {{ add $values.startupSeconds $values.minReadySeconds 600 }}
  selector:
    matchLabels: {{- include "tokenwire.selector" $self | nindent 6 }}
  template:
    metadata: {{- include "tokenwire.podMetadata" $self | nindent 6 }}
    spec:
      terminationGracePeriodSeconds: {{ add $values.drainSeconds (empty $engine.name | ternary 15 45) }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- include "tokenwire.pod" $self | nindent 6 }}
        {{- if $values.modelClaim }}
        - { name: models, persistentVolumeClaim: { claimName: {{ quote $values.modelClaim }} } }
        {{- else }}
        - { name: models, emptyDir: {} }
        {{- end }}
        {{- if $engine.name }}
        - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: {{ quote $engine.sharedMemory }} } }
      initContainers:
        - {{ include "tokenwire.engine" . | indent 10 | trim }}
        {{- end }}
      containers:
        - args:
            - worker
            - {{ .Values.ipv6 | ternary "--host=::" "--host=0.0.0.0" | quote }}
            - --port=50051
            - --metrics-port=9090
            - {{ printf "--model=%s" .Values.model | quote }}
            {{- with get . "Pool" }}
            - --pool={{ . }}
            {{- end }}
            {{- with .Values.revision }}
            - {{ printf "--revision=%s" . | quote }}
            {{- end }}
            {{- if $engine.name }}
            - --engine={{ $engine.name }}
            - --engine-url=http://127.0.0.1:30000
            {{- else }}
            - --device={{ $values.device }}
            {{- end }}
            - --drain-timeout={{ int $values.drainSeconds }}
            - --checkpoint-dir=/checkpoints
            {{- if .Values.lora.enabled }}
            - --enable-lora
            - --max-loras={{ int .Values.lora.maxLoras }}
            - --max-lora-rank={{ int .Values.lora.maxRank }}
            {{- end }}
            {{- if .Values.grpcTlsSecret }}
            - --grpc-cert=/grpc-tls/tls.crt
            - --grpc-key=/grpc-tls/tls.key
            - --grpc-client-ca=/grpc-tls/ca.crt
            {{- end }}
            {{- range $values.args }}
            - {{ quote . }}
            {{- end }}
          ports: [{ name: grpc, containerPort: 50051 }, { name: metrics, containerPort: 9090 }]
          resources: {{ empty $engine.name | ternary $resources $engine.workerResources | toJson }}
          {{- $ready := dict "grpc" (dict "port" 50051) }}
          {{- $alive := dict "grpc" (dict "port" 50051 "service" "liveness") }}
          {{- if .Values.grpcTlsSecret }}
          {{- /* The kubelet's gRPC probes cannot speak TLS. A worker listens once ready, and exits if it is stuck. */}}
          {{- $ready = dict "tcpSocket" (dict "port" 50051) }}
          {{- $alive = $ready }}
          {{- end }}
          startupProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" (div $values.startupSeconds 5)) $alive | toJson }}
          readinessProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" 1) $ready | toJson }}
          livenessProbe: {{ merge (dict "timeoutSeconds" 5) $alive | toJson }}
          {{- include "tokenwire.container" $self | nindent 10 }}
            - { name: models, mountPath: /models }
---
apiVersion: v1
kind: Service
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
spec:
  clusterIP: None
  # Gateways judge workers for themselves, and must go on hearing one that drains.
  publishNotReadyAddresses: true
  selector: {{- include "tokenwire.selector" $self | nindent 4 }}
  ports: [{ name: grpc, port: 50051 }]
{{- end }}
