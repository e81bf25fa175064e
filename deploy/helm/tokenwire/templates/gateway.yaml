{{- $self := list . "gateway" }}
{{- $values := .Values.gateway }}
{{- $weights := .Values.weights }}
{{- if and .Values.lora.modules (empty $weights.trainerClaim) }}
{{- fail "lora.modules needs weights.trainerClaim." }}
{{- end }}
{{- if and .Values.lora.modules (not .Values.lora.enabled) }}
{{- fail "lora.modules needs lora.enabled." }}
{{- end }}
{{- $workers := printf "%s.%s.svc" (include "tokenwire.name" (list . "worker")) .Release.Namespace }}
{{- $redis := printf "redis://%s.%s.svc:6379" (include "tokenwire.name" (list . "redis")) .Release.Namespace }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  progressDeadlineSeconds: {{ add .Values.worker.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "tokenwire.selector" $self | nindent 6 }}
  template:
    metadata: {{- include "tokenwire.podMetadata" $self | nindent 6 }}
    spec:
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
      {{- include "tokenwire.pod" $self | nindent 6 }}
        {{- with $weights.trainerClaim }}
        - { name: trainer, persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true } }
        {{- end }}
      containers:
        - args:
            - gateway
            - {{ .Values.ipv6 | ternary "--host=::" "--host=0.0.0.0" | quote }}
            - --port=8000
            - --worker=dns:{{ $workers }}:50051
            {{- range $name, $_ := .Values.extraModels }}
            - --worker={{ $name }}=dns:{{ include "tokenwire.name" (list $ (print "worker-" $name)) }}.{{ $.Release.Namespace }}.svc:50051
            {{- end }}
            - {{ printf "--redis=%s" (.Values.redis.url | default $redis) | quote }}
            - --redis-prefix=tokenwire:{{ .Release.Namespace }}:{{ .Release.Name }}
            # New connections keep arriving until every node has seen this pod leave the Service.
            - --drain-delay=10
            - --drain-timeout={{ int $values.drainSeconds }}
            {{- if $weights.trainerClaim }}
            - {{ printf "--weights-root=%s" $weights.trainerPath | quote }}
            {{- end }}
            - --checkpoint-dir=/checkpoints
            {{- range $name, $path := .Values.lora.modules }}
            - {{ printf "--lora-modules=%s=%s" $name $path | quote }}
            {{- end }}
            {{- if .Values.grpcTlsSecret }}
            - --worker-tls-ca=/grpc-tls/ca.crt
            - --worker-tls-cert=/grpc-tls/tls.crt
            - --worker-tls-key=/grpc-tls/tls.key
            {{- end }}
            {{- range $values.args }}
            - {{ quote . }}
            {{- end }}
          ports: [{ name: http, containerPort: 8000 }]
          resources: {{ toJson $values.resources }}
          # A new gateway must reach a worker before it replaces an old one.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div .Values.worker.startupSeconds 5 }}
          # From then on it stays in the Service, where requests can wait out a gap between workers.
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: { port: http }
            failureThreshold: 6
          {{- include "tokenwire.container" $self | nindent 10 }}
            {{- if $weights.trainerClaim }}
            - { name: trainer, mountPath: {{ quote $weights.trainerPath }}, readOnly: true }
            {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenwire.metadata" $self | nindent 2 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "tokenwire.selector" $self | nindent 4 }}
  ports: [{ name: http, port: {{ $values.service.port }}, targetPort: http }]
{{- if $values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "tokenwire.name" $self }} }
  minReplicas: {{ $values.autoscaling.minReplicas }}
  maxReplicas: {{ $values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ $values.autoscaling.targetCpuPercent }} }
  behavior:
    # Load stops during every training step, which is no reason to shrink.
    scaleDown: { stabilizationWindowSeconds: 1800 }
{{- end }}
