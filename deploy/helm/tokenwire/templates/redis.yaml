{{- if not .Values.redis.url }}
{{- $self := list . "redis" }}
{{- $values := .Values.redis.bundled }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
spec:
  serviceName: {{ include "tokenwire.name" $self }}
  selector:
    matchLabels: {{- include "tokenwire.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenwire.selector" $self | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: redis
          image: {{ quote $values.image }}
          command: [sh, -c, 'exec redis-server --requirepass "$PASSWORD" "$@"', redis]
          # Each write is on disk before it is acknowledged, so a crash loses no turn.
          args: [--port, "6379", --dir, /data, --appendonly, "yes", --appendfsync, always, --save, "", --protected-mode, "no"]
          env:
            - {{ include "tokenwire.internal" (list . "PASSWORD" "redis-password") }}
          ports: [{ name: redis, containerPort: 6379 }]
          resources: {{ toJson $values.resources }}
          readinessProbe: { tcpSocket: { port: redis }, periodSeconds: 2 }
          securityContext: {{- include "tokenwire.containerSecurity" $self | nindent 12 }}
          volumeMounts: [{ name: data, mountPath: /data }]
  {{- if not $values.storage }}
      volumes: [{ name: data, emptyDir: {} }]
  {{- else }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ quote $values.storage }} } }
        {{- with $values.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "tokenwire.metadata" $self | nindent 2 }}
spec:
  selector: {{- include "tokenwire.selector" $self | nindent 4 }}
  ports: [{ name: redis, port: 6379 }]
{{- end }}
