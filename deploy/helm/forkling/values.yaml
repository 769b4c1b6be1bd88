# docs/kubernetes.md is the guide. Sizes are whole numbers of Mi, Gi or Ti.

image:
  # Required. Where you pushed the archive that `make image` builds.
  repository: ""
  # By default the chart's appVersion, with "-emulated" after it if host is emulated.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets with the registry's credentials.
  pullSecrets: []

# Required. Clients use api.DOMAIN, and sandboxes' ports are PORT-ID.DOMAIN.
domain: ""

store:
  # Required. s3://BUCKET or s3://BUCKET/PREFIX. The bucket must exist, and honour conditional writes.
  url: ""
  region: ""
  # For a store other than Amazon's.
  endpoint: ""
  # Lets the endpoint be http://, which sends guests' memory and disks in the clear.
  allowHttp: false
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without it, the pod's or the node's role is used.
  existingSecret: ""

# The chart makes each of these at the first install, and keeps it through upgrades and uninstalls.
# A tool that renders charts without the cluster, such as Argo CD, would make new ones each time, so give it your own.
fleetSecret:
  # A Secret whose `secret` has at least 32 random characters. It must never change: it encrypts secrets in the bucket.
  existingSecret: ""
operatorKey:
  # A Secret whose `key` is e2b_ and 40 hexadecimal digits.
  existingSecret: ""

# The number of daemons, unless autoscaling is enabled.
replicas: 3
# Each daemon's memory, its guests included. It is both the pod's request and its limit.
memory: 16Gi
cpu:
  request: 2
  # No limit, since a throttled daemon holds up the page faults of all its guests.
  limit: null

# native runs guests on the node's KVM.
# emulated runs them in QEMU, 10 to 50 times slower and with no security boundary. It needs no device, and ignores `kvm`.
host: native

kvm:
  # How a daemon gets /dev/kvm and /dev/userfaultfd.
  #   plugin      The chart runs its device plugin on the nodes. Daemons meet the "restricted" Pod Security Standard.
  #               The plugin is root with the one capability MKNOD, and mounts one folder of the node.
  #   resource    A device plugin that you run already offers them as `resources`. Daemons are as restricted as above.
  #               Unless the devices are open to everyone, list their group in `groups`.
  #               Without /dev/userfaultfd, all of a guest's memory is loaded before it starts.
  #   privileged  Daemons are privileged and root, so whoever takes one over has its node.
  access: plugin
  resources: []
  groups: []
  plugin:
    # Its pods need a namespace that allows hostPath volumes. By default it is the release's.
    namespace: ""
    kubeletFolder: /var/lib/kubelet

# Each daemon's own disk, which holds what is not in the bucket yet, and copies of what is.
cache:
  # claim      A volume that outlives the pod, so a new pod starts warm and uploads what the old one could not.
  # emptyDir   The node's disk. What a deleted pod had not uploaded is lost.
  kind: claim
  # By default the cluster's. Prefer a local SSD.
  storageClass: ""
  volumeSize: 100Gi
  # The part of the volume for copies. The rest is for running guests, and for the space to pause them.
  size: 32Gi

# The shared folder for sandboxes' volumes. Without it the fleet refuses to make volumes.
volumes:
  enabled: false
  # Give one of these two. Either must allow ReadWriteMany. A claim that the chart made is kept at an uninstall.
  existingClaim: ""
  storageClass: ""
  size: 100Gi

# Flags of `forkling serve`, which docs/reference.md describes. An empty one has the daemon's default.
daemon:
  # Set it before the first sandbox if the nodes' processors may ever differ.
  cpuBaseline: ""
  # Where sandboxes may connect to: `public`, domains, addresses and ranges. By default nowhere.
  egress: []
  memoryReserve: ""
  recoveryDelay: ""
  logLevel: info
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

termination:
  # The daemon is left alone for this long, while proxies learn that it is going.
  settleSeconds: 5
  # Then it hands over its sandboxes, and waits up to this long for requests and streams.
  drainSeconds: 60
  # It is killed after this long in all. What the other two leave is for uploads, and must be at least 30 seconds.
  graceSeconds: 600

# How long a new daemon must have been ready before an upgrade stops the next. Keep it above the cluster's DNS
# cache time, commonly 30 seconds, so that its peers have found it.
minReadySeconds: 35

disruptionBudget:
  enabled: true
  maxUnavailable: 1

ingress:
  # Without it, put a proxy of your own that ends TLS before the Service.
  enabled: true
  className: ""
  # Required with the ingress. A Secret with a certificate for *.DOMAIN.
  tlsSecret: ""
  # These let long streams and large files through ingress-nginx. Other controllers ignore them.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "86400"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "86400"

service:
  annotations: {}

# The Service speaks plain HTTP. This lets only the daemons and the pods in `from` reach it.
networkPolicy:
  enabled: false
  # NetworkPolicy peers: your ingress controller, and Prometheus.
  from: []

# Needs an adapter that offers forkling_reserved_memory_ratio as a custom metric of pods.
autoscaling:
  enabled: false
  minReplicas: 3
  maxReplicas: 10
  # The share of the daemons' memory that running guests may grow to.
  targetReservedPercent: 60

monitoring:
  # These two need the Prometheus Operator.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap, with the label by which Grafana's sidecar finds dashboards.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

serviceAccount:
  # For a role that gives access to the bucket. The account has no rights in the cluster.
  annotations: {}

clusterDomain: cluster.local
podAnnotations: {}
podLabels: {}
priorityClassName: ""
# The device plugin follows these two as well.
nodeSelector: {}
tolerations: []
affinity: {}
# By default daemons spread over nodes where they can.
topologySpreadConstraints: []
