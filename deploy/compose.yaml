name: secateur

x-hardened: &hardened
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  SECATEUR_HOME: /data/home
  SECATEUR_TOKEN: ${SECATEUR_TOKEN:?Set SECATEUR_TOKEN to the bearer token that clients will send}
  SECATEUR_SERVE__HOST: 0.0.0.0

services:
  service:
    <<: *hardened
    image: secateur-service:local
    pull_policy: never
    user: "1034:1034"
    entrypoint: [python, -m, secateur_service]
    environment: *environment
    ports: ["127.0.0.1:3000:3000"]
    volumes: [home:/data]
    # The controller's image gives the new volume its owner.
    depends_on: [controller]

  controller:
    <<: *hardened
    build: {context: .., dockerfile: deploy/Dockerfile}
    user: "1034:1034"
    command: [secateur, control]
    environment:
      <<: *environment
      SECATEUR_LOOP__PROMETHEUS: http://prometheus:9090
    ports: ["127.0.0.1:3001:3001"]
    volumes: [home:/data]

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      # The default of 15 days is shorter than the month between re-prunes.
      - --storage.tsdb.retention.time=400d
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", prometheus:/prometheus]

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set GRAFANA_PASSWORD to the password of Grafana's admin}
      # Each of these would otherwise contact Grafana Labs or another outside host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:3002:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  home:
  prometheus:
  grafana:
