{{- range $model := .Values.reprune.models }}
{{- range $job, $schedule := dict "reprune" $.Values.reprune.schedule "check" $.Values.reprune.checkSchedule }}
{{- if $schedule }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- /* A model's name may hold characters that a Kubernetes name may not. */}}
  name: {{ include "secateur.name" $ }}-{{ $job }}-{{ sha256sum $model | trunc 8 }}
  labels: {{- include "secateur.labels" $ | nindent 4 }}
  annotations: {secateur/model: {{ quote $model }}}
spec:
  schedule: {{ quote $schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {{- include "secateur.labels" $ | nindent 12 }}
            app.kubernetes.io/component: reprune
        spec:
          {{- include "secateur.pod" $ | nindent 10 }}
          restartPolicy: OnFailure
          containers:
            - name: reprune
              image: {{ $.Values.controller.image | quote }}
              command: [secateur, reprune, --name, {{ quote $model }}{{ if eq $job "check" }}, --if-due{{ end }}]
              resources: {{ toJson $.Values.reprune.resources }}
              {{- include "secateur.container" $ | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}
