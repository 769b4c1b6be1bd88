{{- if eq (include "forkling.kvmAccess" .) "plugin" }}
{{- $folder := printf "%s/device-plugins" (clean .Values.kvm.plugin.kubeletFolder) }}
{{- $selector := merge (dict "app.kubernetes.io/component" "device-plugin") (include "forkling.daemonSelector" . | fromYaml) }}
{{- $name := include "forkling.name" . }}
{{- if .Values.kvm.plugin.namespace }}
{{- /* Releases of one name in several namespaces may share the plugins' namespace. */}}
{{- $name = printf "%s-%s" .Release.Namespace $name }}
{{- $_ := set $selector "app.kubernetes.io/part-of" .Release.Namespace }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-kvm
  namespace: {{ .Values.kvm.plugin.namespace | default .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $selector | nindent 8 }}
    spec:
      {{- include "forkling.podBasics" . | nindent 6 }}
      {{- with .Values.affinity.nodeAffinity }}
      affinity:
        nodeAffinity: {{- toYaml . | nindent 10 }}
      {{- end }}
      containers:
        - name: device-plugin
          image: {{ include "forkling.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [tini, --, forkling-device-plugin]
          args: [{{ include "forkling.kvmResource" . }}, {{ quote $folder }}]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            # The kubelet's folder is root's.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [MKNOD]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: device-plugins
              mountPath: {{ quote $folder }}
      volumes:
        - name: device-plugins
          hostPath:
            path: {{ quote $folder }}
            type: Directory
{{- end }}
