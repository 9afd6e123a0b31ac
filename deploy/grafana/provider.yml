apiVersion: 1
providers:
  - name: kvbus
    type: file
    options:
      path: /etc/grafana/dashboards
