{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "forkling.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels (include "forkling.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "forkling.daemonSelector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      authorization:
        type: Bearer
        credentials:
          name: {{ include "forkling.keySecret" $ | quote }}
          key: key
{{- end }}
{{- end }}
{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "forkling.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels (include "forkling.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- /* The operator names a PodMonitor's job NAMESPACE/NAME. */}}
  {{- $job := printf "job=\"%s/%s\"" $.Release.Namespace (include "forkling.name" $) }}
  {{- $.Files.Get "files/rules.yaml" | replace "job=\"forkling\"" $job | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "forkling.name" $ }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels (include "forkling.labels" $ | fromYaml) | toYaml | nindent 4 }}
data:
  forkling.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
