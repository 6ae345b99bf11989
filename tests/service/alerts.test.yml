# For `promtool test rules`. Each alert fires for one series, and stays quiet for its control.
rule_files: [../../dashboards/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="governor",instance="down"}', values: 0x30}
      - {series: 'up{job="governor",instance="restarted"}', values: 1x18 0 0 1x9}
      - {series: 'governor_runs_total{agent="greedy",outcome="memory"}', values: _x17 0 1x12}
      - {series: 'governor_runs_total{agent="reformed",outcome="memory"}', values: 0 1x29}
      - {series: 'governor_runs_total{agent="victim",outcome="crowded_out"}', values: 0x17 1x12}
      - {series: 'governor_runs_total{agent="orphan",outcome="lost"}', values: 0x17 1x12}
      - {series: 'governor_runs_total{agent="good",outcome="exited"}', values: 0+9x30}
      - {series: 'governor_limit_hits_total{agent="bomb",limit="pids",owner="agent"}', values: 0x17 500x12}
      - {series: 'governor_limit_hits_total{agent="victim",limit="pids",owner="pool"}', values: 0x17 5x12}
      - {series: 'governor_limit_usage_ratio{agent="tight",limit="memory"}', values: 0.95x30}
      - {series: 'governor_limit_usage_ratio{agent="good",limit="memory"}', values: 0.5x18 0.95x11}
      - {series: 'governor_cpu_throttled_seconds_total{agent="busy"}', values: 0+50x30}
      - {series: 'governor_cpu_throttled_seconds_total{agent="good"}', values: 0+5x30}
      - {series: 'governor_pool_memory_bytes{pool="full"}', values: 95x30}
      - {series: 'governor_pool_memory_limit_bytes{pool="full"}', values: 100x30}
      - {series: 'governor_pool_memory_bytes{pool="forky"}', values: 10x30}
      - {series: 'governor_pool_memory_limit_bytes{pool="forky"}', values: 100x30}
      - {series: 'governor_pool_tasks{pool="forky"}', values: 99x30}
      - {series: 'governor_pool_tasks_limit{pool="forky"}', values: 100x30}
      - {series: 'governor_pool_tasks{pool="roomy"}', values: 10x30}
      - {series: 'governor_pool_tasks_limit{pool="roomy"}', values: 100x30}
      - {series: 'governor_start_failures_total{backend="systemd"}', values: 0+1x30}
      - {series: 'governor_start_failures_total{backend="portable"}', values: 0x17 1x12}
      - {series: 'governor_starts_total{instance="fell",backend="systemd"}', values: 40x30}
      - {series: 'governor_starts_total{instance="fell",backend="portable"}', values: 0+1x30}
      - {series: 'governor_starts_total{instance="container",backend="systemd"}', values: 0x30}
      - {series: 'governor_starts_total{instance="container",backend="portable"}', values: 0+1x30}
      - {series: 'governor_records_missed_total{instance="late"}', values: 0x17 80x12}
      - {series: 'governor_records_missed_total{instance="prompt"}', values: 0x30}
      - {series: 'governor_runs_total{agent="filler",outcome="disk"}', values: 0x17 1x12}
      - {series: 'governor_runs_total{agent="sleeper",outcome="wall_time"}', values: 0x17 1x12}
      - {series: 'governor_runs_total{instance="a",user="ann",agent="spinner",outcome="cpu_time"}', values: 0x17 1x12}
      - {series: 'governor_runs_total{instance="a",user="bob",agent="spinner",outcome="cpu_time"}', values: 0x30}
      - {series: 'governor_runs_total{agent="good",outcome="disk"}', values: 0x30}
      - {series: 'governor_runs_total{agent="good",outcome="wall_time"}', values: 0x30}
      - {series: 'governor_pool_waiting{pool="evals",user="ann"}', values: 3x30}
      - {series: 'governor_pool_wait_seconds_count{pool="evals",user="ann"}', values: 9x30}
      - {series: 'governor_pool_waiting{pool="evals",user="bob"}', values: 300x30}
      - {series: 'governor_pool_wait_seconds_count{pool="evals",user="bob"}', values: 0+1x30}
      - {series: 'governor_pool_waiting{pool="never opened"}', values: 1x30}
      - {series: 'governor_pool_waiting{pool="empty"}', values: 0x30}
      - {series: 'governor_runs_held{agent="stuck",pool="evals"}', values: 1x30}
      - {series: 'governor_held_seconds_total{agent="stuck",pool="evals"}', values: 0+60x30}
      - {series: 'governor_runs_held{agent="brief",pool="evals"}', values: 1x30}
      - {series: 'governor_held_seconds_total{agent="brief",pool="evals"}', values: 0+5x30}
    promql_expr_test:
      - expr: count without (alertstate, severity, job, owner, limit, outcome) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="GovernorDown",instance="down"}', value: 1}
          - {labels: '{alertname="GovernorAgentOutOfMemory",agent="greedy"}', value: 1}
          - {labels: '{alertname="GovernorAgentAtTaskLimit",agent="bomb"}', value: 1}
          - {labels: '{alertname="GovernorAgentNearLimit",agent="tight"}', value: 1}
          - {labels: '{alertname="GovernorAgentThrottled",agent="busy"}', value: 1}
          - {labels: '{alertname="GovernorAgentCrowdedOut",agent="victim"}', value: 1}
          - {labels: '{alertname="GovernorPoolNearlyFull",pool="full"}', value: 1}
          - {labels: '{alertname="GovernorPoolNearlyFull",pool="forky"}', value: 1}
          - {labels: '{alertname="GovernorAgentHeld",agent="stuck",pool="evals"}', value: 1}
          - {labels: '{alertname="GovernorRunsLost",agent="orphan"}', value: 1}
          - {labels: '{alertname="GovernorStartsFailing",backend="systemd"}', value: 1}
          - {labels: '{alertname="GovernorFellBack",instance="fell",backend="portable"}', value: 1}
          - {labels: '{alertname="GovernorRecordsMissed",instance="late"}', value: 1}
          - {labels: '{alertname="GovernorAgentOutOfDisk",agent="filler"}', value: 1}
          - {labels: '{alertname="GovernorAgentOutOfTime",agent="sleeper"}', value: 1}
          - {labels: '{alertname="GovernorAgentOutOfCpuTime",agent="spinner",instance="a",user="ann"}', value: 1}
          - {labels: '{alertname="GovernorQueueStuck",pool="evals",user="ann"}', value: 1}
          - {labels: '{alertname="GovernorQueueStuck",pool="never opened"}', value: 1}
    alert_rule_test:
      - alertname: GovernorAgentOutOfCpuTime
        eval_time: 21m
        exp_alerts:
          - exp_labels: {instance: a, user: ann, agent: spinner, outcome: cpu_time, severity: info}
            exp_annotations:
              summary: "a: user ann: spinner was killed at its CPU budget. See `governor history --outcome cpu_time`."
      - alertname: GovernorAgentOutOfMemory
        eval_time: 21m
        exp_alerts:
          - exp_labels: {agent: greedy, outcome: memory, severity: warning}
            exp_annotations:
              summary: "greedy was killed at its memory limit. See `governor history --outcome memory`."
