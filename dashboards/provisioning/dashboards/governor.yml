# For /etc/grafana/provisioning/dashboards/. Put fleet.json and agent.json in the path below.
apiVersion: 1
providers:
  - name: governor
    folder: Governor
    type: file
    options:
      path: /var/lib/grafana/dashboards/governor
