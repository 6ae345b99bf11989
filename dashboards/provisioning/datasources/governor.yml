# For /etc/grafana/provisioning/datasources/, unless Grafana has a Prometheus data source already.
apiVersion: 1
datasources:
  - name: Prometheus (Governor)
    uid: governor-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # The scrape interval, from which Grafana works out $__rate_interval.
      timeInterval: 15s
