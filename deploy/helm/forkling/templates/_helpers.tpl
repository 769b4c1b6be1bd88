{{/* Short enough for a StatefulSet, whose pods get a label with its name and a hash. */}}
{{- define "forkling.name" -}}
{{- ternary .Release.Name (printf "%s-forkling" .Release.Name) (contains "forkling" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{- define "forkling.labels" -}}
app.kubernetes.io/name: forkling
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "forkling.daemonSelector" -}}
app.kubernetes.io/name: forkling
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: daemon
{{- end -}}

{{- define "forkling.image" -}}
{{- $suffix := ternary "-emulated" "" (eq .Values.host "emulated") -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion $suffix) }}
{{- end -}}

{{/* What the daemons' pods and the device plugin's have in common. */}}
{{- define "forkling.podBasics" -}}
automountServiceAccountToken: false
{{- /* A Service named forkling would add variables that start with FORKLING_. */}}
enableServiceLinks: false
nodeSelector: {{ merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") | toJson }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* The value of kvm.access, or "none" where no device is needed. */}}
{{- define "forkling.kvmAccess" -}}
{{- ternary "none" .Values.kvm.access (eq .Values.host "emulated") -}}
{{- end -}}

{{/* Each release has its own, since the kubelet keeps one plugin for a name. Its socket's path may have 107 bytes. */}}
{{- define "forkling.kvmResource" -}}
devices.forkling/kvm-{{ printf "%s/%s" .Release.Namespace .Release.Name | sha256sum | trunc 8 }}
{{- end -}}

{{- define "forkling.fleetSecret" -}}
{{- .Values.fleetSecret.existingSecret | default (printf "%s-fleet" (include "forkling.name" .)) -}}
{{- end -}}

{{- define "forkling.keySecret" -}}
{{- .Values.operatorKey.existingSecret | default (printf "%s-key" (include "forkling.name" .)) -}}
{{- end -}}

{{- define "forkling.volumesClaim" -}}
{{- .Values.volumes.existingClaim | default (printf "%s-volumes" (include "forkling.name" .)) -}}
{{- end -}}

{{/* Turns a size such as 16Gi into a number of MiB. */}}
{{- define "forkling.mebibytes" -}}
{{- mul (regexFind "^[0-9]+" . | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[MGT]i$" .)) -}}
{{- end -}}
