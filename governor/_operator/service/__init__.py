"""`governor serve`: the history and the live runs as Prometheus metrics. docs/operating.md lists them."""
