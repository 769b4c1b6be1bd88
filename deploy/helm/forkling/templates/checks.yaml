{{- /* The rules that values.schema.json cannot state clearly. This renders nothing. */ -}}
{{- $problems := list -}}
{{- with .Values -}}

{{- if not .image.repository -}}
  {{- $problems = append $problems "image.repository is required: push the archive that `make image` builds, and name it here" -}}
{{- end -}}
{{- if not .domain -}}
  {{- $problems = append $problems "domain is required: clients use api.DOMAIN, and sandboxes' ports are PORT-ID.DOMAIN" -}}
{{- end -}}
{{- if not .store.url -}}
  {{- $problems = append $problems "store.url is required: the daemons share a bucket, such as s3://BUCKET/PREFIX" -}}
{{- end -}}
{{- if and (hasPrefix "http://" .store.endpoint) (not .store.allowHttp) -}}
  {{- $problems = append $problems "store.endpoint would get all data in the clear: use https, or set store.allowHttp" -}}
{{- end -}}
{{- if and .ingress.enabled (not .ingress.tlsSecret) -}}
  {{- $problems = append $problems "ingress.tlsSecret is required: name a Secret with a certificate for *.DOMAIN, or turn ingress.enabled off" -}}
{{- end -}}

{{- $leastMemory := ternary "3Gi" "1Gi" (eq .host "emulated") -}}
{{- if lt (include "forkling.mebibytes" .memory | atoi) (include "forkling.mebibytes" $leastMemory | atoi) -}}
  {{- $problems = append $problems (printf "memory is %s, and must be at least %s on the %s host" .memory $leastMemory .host) -}}
{{- end -}}
{{- if and .daemon.memoryReserve (ge (include "forkling.mebibytes" (.daemon.memoryReserve | default "1Mi") | atoi) (include "forkling.mebibytes" .memory | atoi)) -}}
  {{- $problems = append $problems "daemon.memoryReserve must be less than memory, or no guest could start" -}}
{{- end -}}
{{- if and .cpu.limit (lt (float64 .cpu.limit) (float64 .cpu.request)) -}}
  {{- $problems = append $problems "cpu.limit must be at least cpu.request" -}}
{{- end -}}
{{- if ge (include "forkling.mebibytes" .cache.size | atoi) (include "forkling.mebibytes" .cache.volumeSize | atoi) -}}
  {{- $problems = append $problems (printf "cache.size (%s) must be less than cache.volumeSize (%s), which also holds running guests" .cache.size .cache.volumeSize) -}}
{{- end -}}

{{- if and (eq .kvm.access "resource") (not .kvm.resources) -}}
  {{- $problems = append $problems "kvm.resources must name your device plugin's resource, since kvm.access is resource" -}}
{{- end -}}
{{- if and (ne .kvm.access "resource") (or .kvm.resources .kvm.groups) -}}
  {{- $problems = append $problems "kvm.resources and kvm.groups are only for kvm.access: resource" -}}
{{- end -}}
{{- if and (eq (include "forkling.kvmAccess" $) "plugin") (not .kvm.plugin.namespace) -}}
  {{- $level := lookup "v1" "Namespace" "" $.Release.Namespace | dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "privileged" -}}
  {{- if ne $level "privileged" -}}
    {{- $problems = append $problems (printf "kvm.plugin.namespace must name a namespace that allows hostPath volumes, such as kube-system: %s enforces the %s standard" $.Release.Namespace $level) -}}
  {{- end -}}
{{- end -}}
{{- if and .volumes.enabled (eq (empty .volumes.existingClaim) (empty .volumes.storageClass)) -}}
  {{- $problems = append $problems "give either volumes.existingClaim or volumes.storageClass, which must allow ReadWriteMany" -}}
{{- end -}}
{{- if and (not .volumes.enabled) (or .volumes.existingClaim .volumes.storageClass) -}}
  {{- $problems = append $problems "volumes.enabled is off, so volumes.existingClaim and volumes.storageClass would do nothing" -}}
{{- end -}}
{{- if and .networkPolicy.enabled (not .networkPolicy.from) -}}
  {{- $problems = append $problems "networkPolicy.from must list your ingress controller, or no client could reach the fleet" -}}
{{- end -}}

{{- $leastGrace := add .termination.settleSeconds .termination.drainSeconds 30 -}}
{{- if lt (int64 .termination.graceSeconds) $leastGrace -}}
  {{- $problems = append $problems (printf "termination.graceSeconds must be at least %d, to leave 30 seconds for uploads after settleSeconds and drainSeconds" $leastGrace) -}}
{{- end -}}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) -}}
  {{- $problems = append $problems "autoscaling.minReplicas must not exceed autoscaling.maxReplicas" -}}
{{- end -}}
{{- range $name, $_ := .podLabels -}}
  {{- if hasKey (include "forkling.daemonSelector" $ | fromYaml) $name -}}
    {{- $problems = append $problems (printf "podLabels must not set %s, by which the chart finds its pods" $name) -}}
  {{- end -}}
{{- end -}}

{{- end -}}
{{- if $problems -}}
  {{- fail (printf "\n- %s" (join "\n- " $problems)) -}}
{{- end -}}
