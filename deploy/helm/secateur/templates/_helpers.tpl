{{/* Short enough to leave room for a CronJob's suffix within its 52 characters. */}}
{{- define "secateur.name" -}}
{{ .Release.Name | trunc 28 | trimSuffix "-" }}
{{- end }}

{{- define "secateur.labels" -}}
app.kubernetes.io/name: secateur
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "secateur.pod" -}}
automountServiceAccountToken: false
{{- /* Links would put variables such as SECATEUR_SERVICE_PORT among the settings. */}}
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1034
  runAsGroup: 1034
  fsGroup: 1034
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: state, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
{{- end }}

{{/* Ends in the list of variables, so that a container can add its own. */}}
{{- define "secateur.container" -}}
{{- if not (hasPrefix "s3://" .Values.home) }}{{ fail "home has to be s3://bucket/prefix" }}{{ end -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: state, mountPath: /state}
  - {name: tmp, mountPath: /tmp}
env:
  - {name: HOME, value: /state}
  - {name: BENTOML_HOME, value: /state/bentoml}
  - {name: SECATEUR_HOME, value: {{ .Values.home | quote }}}
  - {name: SECATEUR_SERVE__HOST, value: 0.0.0.0}
  - {name: SECATEUR_LOOP__SCHEDULE, value: {{ .Values.reprune.schedule | quote }}}
  - name: SECATEUR_LOOP__PROMETHEUS
    value: {{ required "reprune.prometheus is required" .Values.reprune.prometheus | quote }}
  - name: SECATEUR_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ required "tokenSecret is required" .Values.tokenSecret | quote }}, key: token}
  {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ required "s3.secret is required" $.Values.s3.secret | quote }}, key: {{ . }}}
  {{- end }}
  - {name: AWS_REGION, value: {{ .Values.s3.region | quote }}}
  {{- with .Values.s3.endpoint }}
  - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
  {{- end }}
  {{- range $section, $values := .Values.settings }}
  - {name: SECATEUR_{{ upper $section }}, value: {{ toJson $values | quote }}}
  {{- end }}
{{- end }}

{{- define "secateur.probes" -}}
startupProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /livez, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
{{- end }}
