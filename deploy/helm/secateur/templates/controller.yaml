{{- $name := printf "%s-controller" (include "secateur.name" .) }}
{{- $labels := printf "%s\napp.kubernetes.io/component: controller" (include "secateur.labels" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "secateur.pod" . | nindent 6 }}
      containers:
        - name: controller
          image: {{ required "controller.image is required" .Values.controller.image | quote }}
          command: [secateur, control, --no-schedule]
          ports: [{name: http, containerPort: {{ .Values.controller.port }}}]
          resources: {{ toJson .Values.controller.resources }}
          {{- include "secateur.probes" . | nindent 10 }}
          {{- include "secateur.container" . | nindent 10 }}
            - {name: SECATEUR_LOOP__CONTROL_PORT, value: {{ .Values.controller.port | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports: [{name: http, port: {{ .Values.controller.port }}, targetPort: http}]
