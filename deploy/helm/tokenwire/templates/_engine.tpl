{{/*
The container of a vLLM or SGLang beside its worker. Its flags and variables are those of worker/backends/remote/engine-launch.ts.
As a sidecar it is up before the worker starts, and is stopped only once the worker has drained.
*/}}
{{- define "tokenwire.engine" -}}
{{- $values := .Values.engine -}}
{{- $lora := .Values.lora -}}
{{- $gpus := int $values.gpus -}}
{{- $vllm := eq $values.name "vllm" -}}
name: engine
image: {{ required "engine.name needs engine.image." $values.image | quote }}
restartPolicy: Always
command: [{{ $values.name }}, serve]
args:
  {{- if $vllm }}
  - {{ quote .Values.model }}
  - --enable-scale-out
  - --logprobs-mode=processed_logprobs
  - --max-logprobs=1025
  - --generation-config=vllm
  - --disable-uvicorn-access-log
  {{- if $gpus }}
  - --enable-sleep-mode
  - --enable-trace-replay
  - '--weight-transfer-config={"backend":"nccl"}'
  {{- else }}
  - --no-enable-chunked-prefill
  {{- end }}
  {{- if $lora.enabled }}
  {{- $rank := int $lora.maxRank }}
  {{- range list 512 320 256 128 64 32 16 8 1 }}{{ if ge . (int $lora.maxRank) }}{{ $rank = . }}{{ end }}{{ end }}
  - --enable-lora
  - --max-loras={{ int $lora.maxLoras }}
  - --max-lora-rank={{ $rank }}
  {{- end }}
  {{- else }}
  - {{ printf "--model-path=%s" .Values.model | quote }}
  - --incremental-streaming-output
  - --log-level-http=warning
  {{- if $gpus }}
  - --enable-memory-saver
  - --enable-weights-cpu-backup
  {{- else }}
  - --device=cpu
  {{- end }}
  {{- if $lora.enabled }}
  - --enable-lora
  - --max-lora-rank={{ int $lora.maxRank }}
  - --lora-target-modules=all
  {{- end }}
  {{- end }}
  {{- with .Values.revision }}
  - {{ printf "--revision=%s" . | quote }}
  {{- end }}
  {{- if gt $gpus 1 }}
  - --tensor-parallel-size={{ $gpus }}
  {{- end }}
  {{- range $values.args }}
  - {{ quote . }}
  {{- end }}
  # The last of a repeated flag counts. No key guards the engine's control routes, so they must stay on loopback.
  - --host=127.0.0.1
  - --port=30000
env:
  - {{ include "tokenwire.internal" (list . ($vllm | ternary "VLLM_API_KEY" "SGLANG_ADMIN_API_KEY") "worker-key") }}
  {{- if $vllm }}
  - { name: VLLM_SERVER_DEV_MODE, value: "1" }
  {{- if $lora.enabled }}
  - { name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1" }
  {{- end }}
  {{- end }}
  - { name: HF_HOME, value: /models }
  # The pod's user has no entry in the image, and the engine's compilers need a name and a home for their caches.
  - { name: HOME, value: /tmp }
  - { name: USER, value: engine }
  {{- range $values.env }}
  - {{ toJson . }}
  {{- end }}
{{- with .Values.worker.secret }}
envFrom: [{ secretRef: { name: {{ quote . }} } }]
{{- end }}
{{- $limits := $gpus | empty | ternary (dict) (dict "nvidia.com/gpu" $gpus) }}
resources: {{ mergeOverwrite (dict "limits" $limits) $values.resources | toJson }}
securityContext: {{- include "tokenwire.containerSecurity" . | nindent 2 }}
startupProbe:
  {{- include "tokenwire.engineProbe" "/health" | nindent 2 }}
  periodSeconds: 5
  failureThreshold: {{ div .Values.worker.startupSeconds 5 }}
# SGLang's /health generates a token, and so fails through a pause. Its own watchdog ends a scheduler that hangs.
livenessProbe:
  {{- include "tokenwire.engineProbe" ($vllm | ternary "/health" "/model_info") | nindent 2 }}
  periodSeconds: 30
  failureThreshold: 6
# The worker names folders to the engine, so each has one path in both containers.
volumeMounts:
  {{- include "tokenwire.sharedMounts" (list . "worker") | nindent 2 }}
  - { name: models, mountPath: /models }
  - { name: shared-memory, mountPath: /dev/shm }
{{- end -}}

{{/* The kubelet's own HTTP probes come from outside the pod, and do not reach loopback. */}}
{{- define "tokenwire.engineProbe" -}}
exec:
  command:
    - python3
    - -c
    - "import http.client as h; c = h.HTTPConnection('127.0.0.1', 30000); c.request('GET', '{{ . }}'); assert c.getresponse().status < 500"
timeoutSeconds: 30
{{- end -}}
