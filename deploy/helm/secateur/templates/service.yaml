{{- $name := printf "%s-service" (include "secateur.name" .) }}
{{- $labels := printf "%s\napp.kubernetes.io/component: service" (include "secateur.labels" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "secateur.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: service
          image: {{ required "service.image is required" .Values.service.image | quote }}
          command: [python, -m, secateur_service]
          ports: [{name: http, containerPort: {{ .Values.service.port }}}]
          resources: {{ toJson .Values.service.resources }}
          {{- include "secateur.probes" . | nindent 10 }}
          {{- include "secateur.container" . | nindent 10 }}
            - {name: SECATEUR_SERVE__PORT, value: {{ .Values.service.port | quote }}}
            - {name: SECATEUR_SERVE__WORKERS, value: {{ .Values.service.workers | quote }}}
            - {name: SECATEUR_SERVE__DRAIN_SECONDS, value: {{ dig "serve" "drain_seconds" 5 .Values.settings | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .Values.service.minReplicas }}
  maxReplicas: {{ .Values.service.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .Values.service.targetCpuPercent }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
