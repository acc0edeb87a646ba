# The whole loop on simulated traffic: docker compose up --build
# Then see the status page at http://127.0.0.1:8000 and Grafana at http://127.0.0.1:3000.
# docs/deployment.md shows how to use a GPU, or your own broker and configuration.
name: onnstream

x-onnstream: &onnstream
  build:
    context: .
    dockerfile: docker/Dockerfile
  environment:
    ONNSTREAM_STORE__URL: /data/snapshots
    ONNSTREAM_LEARN__METRICS_HOST: 0.0.0.0
    ONNSTREAM_LEARN__METRICS_PORT: "8001"
    ONNSTREAM_SERVE__HOST: 0.0.0.0
    ONNSTREAM_SERVE__PORT: "8000"
    ONNSTREAM_SERVE__TOKENS: ${ONNSTREAM_SERVE__TOKENS:-}
  volumes:
    - ${CONFIG_FILE:-./docker/onnstream.toml}:/etc/onnstream/onnstream.toml:ro
    - store:/data
  init: true
  restart: unless-stopped

x-health-timing: &health-timing
  interval: 5s
  timeout: 10s
  retries: 5
  start_period: 2m

services:
  kafka:
    image: apache/kafka:4.3.1
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LOG_RETENTION_BYTES: "1000000000"
      KAFKA_LOG_SEGMENT_BYTES: "100000000"
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      <<: *health-timing
      interval: 15s
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
    restart: unless-stopped

  traffic:
    <<: *onnstream
    command: [simulate, --config, /etc/onnstream/onnstream.toml, --rate, "2000"]
    # Made-up events must never follow CONFIG_FILE to a real topic.
    volumes:
      - ./docker/onnstream.toml:/etc/onnstream/onnstream.toml:ro
    depends_on:
      kafka:
        condition: service_healthy

  learner:
    <<: *onnstream
    command: [learn, --config, /etc/onnstream/onnstream.toml]
    ports:
      - 127.0.0.1:8001:8001
    healthcheck:
      <<: *health-timing
      test: [CMD, python, -c, "import urllib.request as http; http.urlopen('http://127.0.0.1:8001/healthz')"]
    stop_grace_period: 2m # it writes a checkpoint as it stops
    depends_on:
      - traffic

  server:
    <<: *onnstream
    command: [serve, --config, /etc/onnstream/onnstream.toml]
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      <<: *health-timing
      test: [CMD, python, -c, "import urllib.request as http; http.urlopen('http://127.0.0.1:8000/readyz')"]
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.14.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - ${TOKEN_FILE:-/dev/null}:/run/secrets/onnstream-token:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *health-timing
      test: [CMD, promtool, check, ready]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/quality.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./docker/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./docker/grafana/json:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *health-timing
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
    depends_on:
      - prometheus
    restart: unless-stopped

volumes:
  kafka:
  store:
  prometheus:
  grafana:
