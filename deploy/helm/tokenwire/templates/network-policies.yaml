{{- if .Values.networkPolicy.enabled }}
{{- $gateways := list (dict "podSelector" (dict "matchLabels" (include "tokenwire.selector" (list . "gateway") | fromYaml))) }}
{{- /* For each component, the peers that may reach each of its ports. */}}
{{- $clients := .Values.networkPolicy.clients }}
{{- /* Gateways pass an upload's calls on to each other. */}}
{{- $peers := dict "gateway" (dict "http" (empty $clients | ternary $clients (concat $clients $gateways))) }}
{{- $_ := set $peers "worker" (dict "grpc" $gateways "metrics" .Values.networkPolicy.scrapers) }}
{{- range $name, $_ := .Values.extraModels }}
{{- $_ := set $peers (print "worker-" $name) $peers.worker }}
{{- end }}
{{- if not .Values.redis.url }}
{{- $_ := set $peers "redis" (dict "redis" $gateways) }}
{{- end }}
{{- range $component, $ports := $peers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tokenwire.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenwire.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $from := $ports }}
    - ports: [{ port: {{ $port }} }]
      from: {{ toJson $from }}
    {{- end }}
    {{- if and (hasPrefix "worker" $component) $.Values.networkPolicy.trainers }}
    # NCCL chooses its ports as it connects.
    - from: {{ toJson $.Values.networkPolicy.trainers }}
    {{- end }}
{{- end }}
{{- end }}
