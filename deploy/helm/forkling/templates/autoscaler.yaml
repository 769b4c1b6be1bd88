{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "forkling.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "forkling.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: forkling_reserved_memory_ratio
        target:
          type: AverageValue
          averageValue: {{ mul .Values.autoscaling.targetReservedPercent 10 }}m
  behavior:
    # One daemon at a time, so that no sandbox is handed to a daemon that is leaving too.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - type: Pods
          value: 1
          periodSeconds: {{ min .Values.termination.graceSeconds 1800 }}
{{- end }}
