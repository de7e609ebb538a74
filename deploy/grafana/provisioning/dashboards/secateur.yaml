apiVersion: 1
providers:
  - name: Secateur
    folder: Secateur
    type: file
    options: {path: /etc/grafana/dashboards}
