{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "forkling.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "forkling.daemonSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 7410
      from:
        - podSelector:
            matchLabels: {{- include "forkling.daemonSelector" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
{{- end }}
