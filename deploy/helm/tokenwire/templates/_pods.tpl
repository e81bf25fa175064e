{{/* Each of these takes a list of the root context and a component: gateway, worker or redis. */}}

{{- define "tokenwire.name" -}}
{{- $component := include "tokenwire.component" . -}}
{{- printf "%s-%s" ((first .).Release.Name | trunc (min 44 (sub 62 (len $component)) | int) | trimSuffix "-") $component -}}
{{- end -}}

{{/* The workers of one of `extraModels` are a component of their own. Their root context has its name as `Pool`. */}}
{{- define "tokenwire.component" -}}
{{- last . }}{{ if eq (last .) "worker" }}{{ with get (first .) "Pool" }}-{{ . }}{{ end }}{{ end -}}
{{- end -}}

{{- define "tokenwire.selector" -}}
app.kubernetes.io/name: tokenwire
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ include "tokenwire.component" . }}
{{- end -}}

{{- define "tokenwire.metadata" -}}
name: {{ include "tokenwire.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "tokenwire.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "tokenwire.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end -}}

{{- define "tokenwire.podMetadata" -}}
{{- $values := get (first .).Values (last .) -}}
{{- $port := eq (last .) "gateway" | ternary "8000" "9090" -}}
labels: {{- include "tokenwire.selector" . | nindent 2 }}
annotations: {{ merge (dict) $values.podAnnotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" $port) | toJson }}
{{- end -}}

{{/* What the pods of gateways and workers share. It ends in the list of volumes, so that a caller can add more. */}}
{{- define "tokenwire.pod" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
# A Service named "tokenwire" would otherwise set TOKENWIRE_PORT, which is the variable of --port.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{ toJson $root.Values.podSecurityContext }}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
affinity: {{ toJson $values.affinity }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tokenwire.selector" . | nindent 8 }}
volumes:
  - { name: tmp, emptyDir: {} }
  {{- with $root.Values.weights.checkpointClaim }}
  - { name: checkpoints, persistentVolumeClaim: { claimName: {{ quote . }} } }
  {{- else }}
  - { name: checkpoints, emptyDir: {} }
  {{- end }}
  {{- with $root.Values.grpcTlsSecret }}
  - { name: grpc-tls, secret: { secretName: {{ quote . }} } }
  {{- end }}
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* A variable from the Secret that the parts share. It takes the root context, the variable's name and the Secret's key. */}}
{{- define "tokenwire.internal" -}}
{{- $secret := (first .).Values.internalSecret | default (include "tokenwire.name" (list (first .) "internal")) -}}
{{- dict "name" (index . 1) "valueFrom" (dict "secretKeyRef" (dict "name" $secret "key" (last .))) | toJson -}}
{{- end -}}

{{/* What the containers of gateways and workers share. It ends in the list of mounts. */}}
{{- define "tokenwire.container" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
{{- $isWorker := eq (last .) "worker" -}}
{{- $engine := $isWorker | ternary $root.Values.engine.name "" -}}
{{- /* A worker in front of an engine needs no CUDA. */ -}}
{{- $image := empty $engine | ternary $values.image $root.Values.gateway.image -}}
{{- $repository := required (printf "%s.image.repository is required." (last .)) $image.repository -}}
name: {{ last . }}
image: {{ printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) | quote }}
securityContext: {{- include "tokenwire.containerSecurity" . | nindent 2 }}
env:
  - {{ include "tokenwire.internal" (list $root "TOKENWIRE_WORKER_KEY" "worker-key") }}
  {{- if not (or $isWorker $root.Values.redis.url) }}
  - {{ include "tokenwire.internal" (list $root "TOKENWIRE_REDIS_PASSWORD" "redis-password") }}
  {{- end }}
  {{- with $engine }}
  - {{ include "tokenwire.internal" (list $root (eq . "vllm" | ternary "TOKENWIRE_ENGINE_API_KEY" "TOKENWIRE_ENGINE_ADMIN_KEY") "worker-key") }}
  {{- end }}
  {{- range $values.env }}
  - {{ toJson . }}
  {{- end }}
{{- with $values.secret }}
envFrom: [{ secretRef: { name: {{ quote . }} } }]
{{- end }}
volumeMounts:
  {{- include "tokenwire.sharedMounts" . | nindent 2 }}
  {{- if $root.Values.grpcTlsSecret }}
  - { name: grpc-tls, mountPath: /grpc-tls, readOnly: true }
  {{- end }}
{{- end -}}

{{/* The mounts of every container in a pod. */}}
{{- define "tokenwire.sharedMounts" -}}
- { name: tmp, mountPath: /tmp }
{{- $shared := not (empty (first .).Values.weights.checkpointClaim) }}
- { name: checkpoints, mountPath: /checkpoints, readOnly: {{ and $shared (eq (last .) "worker") }} }
{{- range (get (first .).Values (last .)).volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end -}}
