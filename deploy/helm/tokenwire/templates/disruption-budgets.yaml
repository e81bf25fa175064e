{{- range list "gateway" "worker" }}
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
