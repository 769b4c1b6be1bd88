{{- $name := include "forkling.name" . }}
{{- $access := include "forkling.kvmAccess" . }}
{{- /* The image's account. */}}
{{- $account := 7410 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "forkling.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-peers
  # Daemons start in any order. An upgrade still replaces one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: {{ .Values.minReadySeconds }}
  selector:
    matchLabels: {{- include "forkling.daemonSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "forkling.daemonSelector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "forkling.podBasics" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ int .Values.termination.graceSeconds }}
      dnsConfig:
        # The peers' name is looked up every second. By default each search domain would be tried first.
        options:
          - name: ndots
            value: "2"
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "forkling.daemonSelector" . | nindent 14 }}
        {{- end }}
      securityContext:
        fsGroup: {{ $account }}
        # Otherwise each start would walk the whole cache, and open its files to the group.
        fsGroupChangePolicy: OnRootMismatch
        {{- with .Values.kvm.groups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
      containers:
        - name: forkling
          image: {{ include "forkling.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0
            - --port=7410
            - --behind-tls-proxy
            - --domain={{ .Values.domain }}
            - {{ printf "--store=%s" .Values.store.url | quote }}
            - --cache-size={{ include "forkling.mebibytes" .Values.cache.size }}M
            - --peers={{ $name }}-peers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:7410
            - --fleet-secret-file=/etc/forkling/secrets/fleet-secret
            - --key-file=/etc/forkling/secrets/key
            - --drain-time={{ int .Values.termination.drainSeconds }}s
            - --log-json
            - --log-level={{ .Values.daemon.logLevel }}
            {{- if .Values.volumes.enabled }}
            - --volumes=/srv/volumes
            {{- end }}
            {{- with .Values.daemon.cpuBaseline }}
            - --cpu-baseline={{ . }}
            {{- end }}
            {{- with .Values.daemon.memoryReserve }}
            - --memory-reserve={{ include "forkling.mebibytes" . }}M
            {{- end }}
            {{- with .Values.daemon.recoveryDelay }}
            - --recovery-delay={{ . }}
            {{- end }}
            {{- range .Values.daemon.egress }}
            - {{ printf "--egress=%s" . | quote }}
            {{- end }}
            {{- range .Values.daemon.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: FORKLING_HOST
              value: {{ .Values.host }}
            {{- if eq .Values.host "emulated" }}
            # The rest is QEMU's own.
            - name: FORKLING_EMULATED_MEMORY
              value: {{ div (mul (include "forkling.mebibytes" .Values.memory) 2) 3 }}M
            {{- end }}
            {{- with .Values.store.region }}
            - name: AWS_REGION
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.store.endpoint }}
            - name: AWS_ENDPOINT_URL_S3
              value: {{ quote . }}
            {{- end }}
            {{- if .Values.store.allowHttp }}
            - name: AWS_ALLOW_HTTP
              value: "true"
            {{- end }}
            {{- with .Values.daemon.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.store.existingSecret }}
          envFrom:
            - secretRef:
                name: {{ quote . }}
          {{- end }}
          ports:
            - name: http
              containerPort: 7410
          # A daemon with a large home takes a while to open it.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 3
          # A restart takes guests back to their recovery points, so it is only for a daemon that has hung for minutes.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          {{- with .Values.termination.settleSeconds }}
          lifecycle:
            preStop:
              sleep:
                seconds: {{ int . }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: {{ .Values.cpu.request }}
              memory: {{ .Values.memory }}
              {{- if eq .Values.cache.kind "emptyDir" }}
              ephemeral-storage: {{ .Values.cache.volumeSize }}
              {{- end }}
            limits:
              memory: {{ .Values.memory }}
              {{- with .Values.cpu.limit }}
              cpu: {{ . }}
              {{- end }}
              {{- if eq $access "plugin" }}
              {{ include "forkling.kvmResource" . }}: 1
              {{- else if eq $access "resource" }}
              {{- range .Values.kvm.resources }}
              {{ . }}: 1
              {{- end }}
              {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if eq $access "privileged" }}
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            {{- else }}
            runAsNonRoot: true
            runAsUser: {{ $account }}
            runAsGroup: {{ $account }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            {{- end }}
          volumeMounts:
            - name: cache
              mountPath: /var/lib/forkling
            - name: secrets
              mountPath: /etc/forkling/secrets
              readOnly: true
            - name: scratch
              mountPath: /tmp
            # The daemon formats this disk itself, for the first template that is built from an image.
            - name: empty-disk
              mountPath: /usr/lib/forkling/images/empty
            {{- if .Values.volumes.enabled }}
            - name: volumes
              mountPath: /srv/volumes
            {{- end }}
            {{- with .Values.daemon.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ include "forkling.fleetSecret" . | quote }}
                  items: [{key: secret, path: fleet-secret}]
              - secret:
                  name: {{ include "forkling.keySecret" . | quote }}
                  items: [{key: key, path: key}]
        - name: scratch
          emptyDir: {}
        - name: empty-disk
          emptyDir: {}
        {{- if eq .Values.cache.kind "emptyDir" }}
        # A sizeLimit would evict the pod. The daemon watches the disk's free space itself.
        - name: cache
          emptyDir: {}
        {{- end }}
        {{- if .Values.volumes.enabled }}
        - name: volumes
          persistentVolumeClaim:
            claimName: {{ include "forkling.volumesClaim" . | quote }}
        {{- end }}
        {{- with .Values.daemon.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if eq .Values.cache.kind "claim" }}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.cache.volumeSize }}
  {{- end }}
