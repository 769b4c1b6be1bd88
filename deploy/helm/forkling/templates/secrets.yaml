{{- /* The Secrets that the user did not bring. Both outlive the release, since the bucket does. */ -}}
{{- if not .Values.fleetSecret.existingSecret }}
{{- $name := include "forkling.fleetSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
# Where `lookup` sees no cluster, applying a new value then fails instead of making the bucket's secrets unreadable.
immutable: true
data:
  secret: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "secret" (randAlphaNum 64 | b64enc) }}
{{- end }}
{{- if not .Values.operatorKey.existingSecret }}
{{- $name := include "forkling.keySecret" . }}
{{- $new := printf "e2b_%s" (randBytes 32 | sha256sum | trunc 40) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
immutable: true
data:
  key: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "key" (b64enc $new) }}
{{- end }}
