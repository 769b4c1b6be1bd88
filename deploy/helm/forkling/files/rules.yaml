# Alerts for one fleet, whose daemons Prometheus scrapes as the job "forkling". The chart puts in its PodMonitor's job.
groups:
  - name: forkling
    rules:
      - alert: ForklingFleetDown
        expr: absent(up{job="forkling"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No daemon answers.
          description: Look at the pods' events and logs. If they run, check the key with which Prometheus scrapes them.
      - alert: ForklingDaemonDown
        expr: up{job="forkling"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} does not answer."
          description: Look at the pod's events and logs. If it is dead, its sandboxes have gone back to their recovery points.
      - alert: ForklingStoreUnreachable
        expr: forkling_store_reachable{job="forkling"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} cannot reach the bucket."
          description: It starts no sandbox, and others may take over those that it runs. Its log has the store's error.
      - alert: ForklingUploadsBehind
        expr: min_over_time(forkling_unpublished_records{job="forkling"}[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has not caught up with its uploads for 10 minutes."
          description: What is not in the bucket would be lost with this daemon's disk. Check the bucket's speed and errors.
      - alert: ForklingPeersUnreachable
        expr: forkling_peers{job="forkling",state="unreachable"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot reach {{ $value }} of its peers."
          description: Requests for their sandboxes fail there. Check network policies, and that all have the same fleet secret.
      - alert: ForklingSandboxesRecovered
        expr: sum by (job) (increase(forkling_recoveries_total{job="forkling"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Sandboxes of a lost daemon went back to their recovery points.
          description: Their work since then is lost. Find out why the daemon ended without a drain.
      - alert: ForklingHandOversPaused
        expr: sum by (job) (increase(forkling_hand_overs_total{job="forkling",outcome="paused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A daemon that stopped found no peer for some sandboxes, and paused them.
          description: Nothing is lost. Keep one daemon's memory free, so that sandboxes run on through upgrades.
      - alert: ForklingFleetNearlyFull
        expr: >-
          sum by (job) (forkling_guest_memory_bytes{job="forkling"})
          / sum by (job) (forkling_memory_bytes{job="forkling"}) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Running guests may grow to {{ $value | humanizePercentage }} of the fleet's memory.
          description: If they do, new sandboxes are refused. Add daemons.
      - alert: ForklingMemoryLow
        expr: forkling_host_available_memory_bytes{job="forkling"} / forkling_memory_bytes{job="forkling"} < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has {{ $value | humanizePercentage }} of its memory left."
          description: Below its reserve it starts no guest, and below half of that it pauses some. Add daemons or memory.
      - alert: ForklingDiskLow
        expr: >-
          forkling_store_available_bytes{job="forkling"}
          / (forkling_store_available_bytes{job="forkling"} + forkling_store_bytes{job="forkling"}) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has {{ $value | humanizePercentage }} of its disk left."
          description: It pauses guests before the disk is full. Lower cache.size, or enlarge the volume.
      - alert: ForklingRequestsFailing
        # E2B's gateway answers 502 for a sandbox's closed port, which is no fault of the fleet's.
        expr: >-
          sum by (job) (rate(forkling_requests_total{job="forkling",status=~"500|503|504"}[5m]))
          / sum by (job) (rate(forkling_requests_total{job="forkling"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          description: The daemons' logs name the causes.
