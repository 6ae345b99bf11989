# Every alert keeps `instance`, and `user` where the exporter has --all-users. Root then needs that flag on the
# commands that the summaries name.
groups:
  - name: governor
    rules:
      - alert: GovernorDown
        expr: up{job="governor"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} doesn't answer. Limits still hold. See `systemctl status governor`."

      - alert: GovernorAgentOutOfMemory
        expr: increase(governor_runs_total{outcome="memory"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} was killed at its memory limit. See `governor history --outcome memory`.

      - alert: GovernorAgentAtTaskLimit
        expr: increase(governor_limit_hits_total{limit="pids",owner="agent"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} hit its task limit, as a fork bomb does. See `governor ps`.

      - alert: GovernorAgentOutOfDisk
        expr: increase(governor_runs_total{outcome=~"disk|file_size"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} was killed for writing too much. See `governor history --outcome disk,file_size`.

      - alert: GovernorAgentOutOfTime
        expr: increase(governor_runs_total{outcome="wall_time"}[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} was killed at its time limit. See `governor history --outcome wall_time`.

      - alert: GovernorAgentOutOfCpuTime
        expr: increase(governor_runs_total{outcome="cpu_time"}[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} was killed at its CPU budget. See `governor history --outcome cpu_time`.

      - alert: GovernorAgentNearLimit
        expr: governor_limit_usage_ratio{limit=~"memory|pids"} > 0.9
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} is near its {{ $labels.limit }} limit. `governor set` can raise it.

      - alert: GovernorAgentThrottled
        expr: rate(governor_cpu_throttled_seconds_total[5m]) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} is held back by cpu_cores. `governor set --cpus` can raise it.

      - alert: GovernorAgentCrowdedOut
        expr: increase(governor_runs_total{outcome="crowded_out"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            {{ $labels.agent }} died at a pool's or the host's limit, not its own. Run fewer at once.

      - alert: GovernorPoolNearlyFull
        expr: >-
          governor_pool_memory_bytes / governor_pool_memory_limit_bytes > 0.9
          or governor_pool_tasks / governor_pool_tasks_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            Pool {{ $labels.pool }} is over 90% full. See `governor top`.

      # A long queue that moves is a batch at work. This one has admitted nothing, as when a pool was left drained.
      - alert: GovernorQueueStuck
        expr: governor_pool_waiting > 0 unless increase(governor_pool_wait_seconds_count[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            Pool {{ $labels.pool }} has admitted nobody from its queue for 15 minutes. See `governor top`.

      - alert: GovernorAgentHeld
        expr: rate(governor_held_seconds_total[5m]) > 0.5 and governor_runs_held > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            Runs of {{ $labels.agent }} have long been held, since pool {{ $labels.pool }} has no memory to lend.
            See `governor top`, and raise the pool or the reservations.

      - alert: GovernorRunsLost
        expr: increase(governor_runs_total{outcome="lost"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            The keeper of a run of {{ $labels.agent }} died. Look for a kill in the kernel's log.

      - alert: GovernorStartsFailing
        expr: increase(governor_start_failures_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            Runs fail to start. See `governor history --outcome not_started` and `governor doctor`.

      - alert: GovernorFellBack
        expr: >-
          increase(governor_starts_total{backend="portable"}[10m]) > 0
          and ignoring (backend) sum without (backend) (governor_starts_total{backend=~"systemd|cgroup"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            Runs start without a cgroup on a host that has given them one before. See `governor doctor`.

      - alert: GovernorRecordsMissed
        expr: increase(governor_records_missed_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }}: {{ end }}{{ with $labels.user }}user {{ . }}: {{ end -}}
            Runs left the history before they were counted. Raise GOVERNOR_HISTORY_BYTES.
