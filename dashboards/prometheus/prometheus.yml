# A whole configuration. To add Governor to your own, copy the rule file and the job.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: governor
    static_configs:
      # One target for each host's `governor serve --all-users`, or else for each user's own service.
      - targets: ["127.0.0.1:9877"]
