global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: secateur-service
    static_configs: [{targets: ["service:3000"]}]
  - job_name: secateur-controller
    static_configs: [{targets: ["controller:3001"]}]
