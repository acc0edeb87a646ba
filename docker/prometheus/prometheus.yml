global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# Dashboards and alerts tell models apart by the label `model`, so one Prometheus can watch several.
# The credentials file holds one of [serve] tokens. Where there are none, it may be empty.
scrape_configs:
  - job_name: onnstream-learner
    authorization:
      credentials_file: /run/secrets/onnstream-token
    static_configs:
      - targets: ["learner:8001"]
        labels:
          model: default
  - job_name: onnstream-server
    authorization:
      credentials_file: /run/secrets/onnstream-token
    static_configs:
      - targets: ["server:8000"]
        labels:
          model: default
