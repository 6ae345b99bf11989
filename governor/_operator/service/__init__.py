"""`governor serve`: the history and the live runs as Prometheus metrics. docs/metrics.md lists them."""
