{{- $components := list "gateway" "worker" }}
{{- range $name, $_ := .Values.extraModels }}
{{- $components = append $components (print "worker-" $name) }}
{{- end }}
{{- range $components }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tokenwire.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenwire.selector" (list $ .) | nindent 6 }}
{{- end }}
