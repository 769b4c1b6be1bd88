apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "forkling.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
