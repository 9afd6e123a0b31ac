# The whole stack on one host: `docker compose up --build --wait`. See docs/deploy.md.
name: kvbus

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-often: &often
  interval: 2s
  timeout: 5s
  retries: 5
  start_period: 1m

x-service: &service
  <<: *confined
  build: .
  init: true # process 1 ignores SIGTERM until it has a handler, and a service that starts has none
  stop_grace_period: 40s # longer than KVBUS_GRACE_PERIOD
  healthcheck: &ready
    <<: *often
    test:
      - CMD-SHELL
      - >-
        no_proxy='*' python3 -c 'import sys, urllib.request as web; web.urlopen(sys.argv[1])'
        http://$$KVBUS_HTTP_HOST:$$KVBUS_HTTP_PORT/readyz

x-service-settings: &service-settings
  KVBUS_NATS: nats://nats:4222
  KVBUS_HTTP_HOST: 0.0.0.0
  KVBUS_GRACE_PERIOD: 30

x-worker: &worker
  <<: *service
  build:
    context: .
    args:
      EXTRAS: ${KVBUS_EXTRAS:-}
  volumes: ["models:/models"]
  healthcheck:
    <<: *ready
    start_period: 15m # a real model is downloaded first
  depends_on: &bus-and-metrics
    nats: { condition: service_healthy }
    metrics: { condition: service_started } # so it stops later, and hears the last reports

x-worker-settings: &worker-settings
  <<: *service-settings
  KVBUS_NATS_USER: rank
  KVBUS_NATS_PASSWORD: &rank-password ${KVBUS_RANK_PASSWORD:-local-rank}
  KVBUS_HOST: auto
  KVBUS_MODEL: ${KVBUS_MODEL:-synthetic}
  OMP_NUM_THREADS: ${WORKER_THREADS:-2} # else each of the four takes every core

x-paired-worker: &paired-worker
  <<: *worker
  network_mode: service:pair-network
  depends_on:
    <<: *bus-and-metrics
    pair-network: { condition: service_started }

services:
  nats:
    <<: *confined
    image: nats:2.11.8-alpine
    user: "65534:65534"
    entrypoint: [nats-server]
    command: [--config=/etc/nats/kvbus.conf, --addr=0.0.0.0, --http_port=8222]
    environment:
      KVBUS_RANK_PASSWORD: *rank-password
      KVBUS_METRICS_PASSWORD: &metrics-password ${KVBUS_METRICS_PASSWORD:-local-metrics}
      KVBUS_GATEWAY_PASSWORD: &gateway-password ${KVBUS_GATEWAY_PASSWORD:-local-gateway}
      KVBUS_OPERATOR_PASSWORD: &operator-password ${KVBUS_OPERATOR_PASSWORD:-local-operator}
    volumes: ["./deploy/nats.conf:/etc/nats/kvbus.conf:ro"]
    ports: ["127.0.0.1:${NATS_PORT:-4222}:4222"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO-, -Y, "off", "http://127.0.0.1:8222/healthz"]

  # shm needs one network namespace. This holds it, so that either worker can restart alone.
  pair-network:
    <<: *confined
    build: .
    init: true
    entrypoint: [sleep, infinity]

  prefill-0:
    <<: *paired-worker
    command: [serve, prefill, --name=prefill-0]
    environment: { <<: *worker-settings, KVBUS_HTTP_PORT: 8100 }

  decode-0:
    <<: *paired-worker
    command: [serve, decode, --name=decode-0]
    environment: { <<: *worker-settings, KVBUS_HTTP_PORT: 8200 }

  prefill-1:
    <<: *worker
    command: [serve, prefill, --name=prefill-1]
    environment: { <<: *worker-settings, KVBUS_HTTP_PORT: 8101 }

  decode-1:
    <<: *worker
    command: [serve, decode, --name=decode-1]
    environment: { <<: *worker-settings, KVBUS_HTTP_PORT: 8201 }

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *service-settings
      KVBUS_NATS_USER: gateway
      KVBUS_NATS_PASSWORD: *gateway-password
      KVBUS_HTTP_PORT: 8000
      KVBUS_API_KEY: ${KVBUS_API_KEY:-}
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]
    depends_on: # so it is also the first to drain
      prefill-0: { condition: service_healthy }
      prefill-1: { condition: service_healthy }
      decode-0: { condition: service_healthy }
      decode-1: { condition: service_healthy }

  metrics:
    <<: *service
    command: [serve, metrics]
    environment:
      <<: *service-settings
      KVBUS_NATS_USER: metrics
      KVBUS_NATS_PASSWORD: *metrics-password
      KVBUS_HTTP_PORT: 9400
      KVBUS_SUM_RANKS: ${KVBUS_SUM_RANKS:-false}
    ports: ["127.0.0.1:${METRICS_PORT:-9400}:9400"]
    depends_on:
      nats: { condition: service_healthy }

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    entrypoint: [prometheus]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO-, -Y, "off", "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    user: "472"
    environment:
      # Anyone who reaches it may look, and there is no account to guess the password of.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvbus.json
      # It calls nobody outside.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/kvbus.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/kvbus.yml:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO-, -Y, "off", "http://127.0.0.1:3000/api/health"]
    depends_on:
      prometheus: { condition: service_healthy }

  # For `docker compose run --rm operator ps`. `up` leaves it out.
  operator:
    <<: *confined
    restart: "no"
    build: .
    init: true
    profiles: [operator]
    command: [ps]
    environment:
      KVBUS_NATS: nats://nats:4222
      KVBUS_NATS_USER: operator
      KVBUS_NATS_PASSWORD: *operator-password

volumes:
  models:
  prometheus:
  grafana:
