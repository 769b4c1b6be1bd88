apiVersion: v1
kind: Service
metadata:
  name: {{ include "forkling.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector: {{- include "forkling.daemonSelector" . | nindent 4 }}
  ports:
    - name: http
      port: 7410
      targetPort: http
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "forkling.name" . }}-peers
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A daemon that drains is not ready, but its peers must still reach its sandboxes.
  publishNotReadyAddresses: true
  selector: {{- include "forkling.daemonSelector" . | nindent 4 }}
  ports:
    - name: peers
      port: 7410
      targetPort: http
