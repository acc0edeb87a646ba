apiVersion: 1
providers:
  - name: onnstream
    type: file
    options:
      path: /etc/grafana/dashboards
