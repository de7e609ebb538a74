{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "secateur.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "secateur.name" . }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{- include "secateur.labels" . | nindent 6 }}
  endpoints: [{port: http, path: /metrics, interval: 15s}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "secateur.name" . }}
  labels: {{ $labels }}
spec: {{- .Files.Get "rules.yml" | replace "docs/runbook.md" .Values.monitoring.runbookUrl | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "secateur.name" . }}-dashboards
  labels: {{- include "secateur.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
