{{- if not .Values.internalSecret }}
{{- $self := list . "internal" }}
{{- /* An upgrade keeps what the running pods know. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "tokenwire.name" $self)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
data:
  {{- range list "worker-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
