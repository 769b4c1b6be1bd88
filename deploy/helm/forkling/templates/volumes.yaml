{{- if and .Values.volumes.enabled (not .Values.volumes.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "forkling.volumesClaim" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
  annotations:
    # The bucket has no copy of these files.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  storageClassName: {{ quote .Values.volumes.storageClass }}
  resources:
    requests:
      storage: {{ .Values.volumes.size }}
{{- end }}
