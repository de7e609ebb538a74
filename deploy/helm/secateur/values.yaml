# Required: s3://bucket/prefix.
home: ""

s3:
  # Required: a Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""
  # Empty for Amazon S3.
  endpoint: ""
  region: us-east-1

# Required: a Secret whose key `token` is the bearer token that clients send.
tokenSecret: ""

# Sections of secateur.yaml, such as {loop: {approval: true}}.
settings: {}

imagePullSecrets: []

service:
  # Required: the image made from bentofile.yaml.
  image: ""
  port: 3000
  workers: 2
  minReplicas: 2
  maxReplicas: 10
  targetCpuPercent: 60
  resources:
    requests: {cpu: "2", memory: 1Gi}
    limits: {memory: 2Gi}

controller:
  # Required: the image made from deploy/Dockerfile. The re-prune job runs it too.
  image: ""
  port: 3001
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 8Gi}

reprune:
  # Required: where the job reads drift.
  prometheus: ""
  models: [default]
  # In UTC.
  schedule: "0 0 1 * *"
  # A check that re-prunes only on drift or after a missed run. Empty switches it off.
  checkSchedule: "0 12 * * *"
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 16Gi}

monitoring:
  # The ServiceMonitor and the rules need the Prometheus Operator.
  enabled: true
  # The labels by which your Prometheus selects them.
  labels: {}
  # Where your copy of docs/runbook.md can be read.
  runbookUrl: docs/runbook.md
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboards: true
