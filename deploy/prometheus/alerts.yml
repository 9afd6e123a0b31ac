groups:
  - name: kvbus-ranks
    rules:
      # Only while the metrics service can hear: otherwise every rank looks gone.
      - alert: KVBusNoReadyPrefill
        expr: absent(kvbus_rank_ready{role="prefill"} == 1) and on () kvbus_metrics_bus_up == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No prefill rank is ready. `kvbus ps` gives each one's reason.

      - alert: KVBusNoReadyDecode
        expr: absent(kvbus_rank_ready{role="decode"} == 1) and on () kvbus_metrics_bus_up == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No decode rank is ready. `kvbus ps` gives each one's reason.

      # The maximum is over incarnations, so a rank that has come back is not silent.
      # `for` must stay below the metrics service's series_expiry.
      - alert: KVBusRankSilent
        expr: max by (role, name, rank) (kvbus_rank_up) == 0 and on () kvbus_metrics_bus_up == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.name }} {{ $labels.rank }} stopped reporting, and did not close."

      - alert: KVBusRankCrashing
        expr: count by (role, name, rank) (last_over_time(kvbus_rank_up[15m]) == 0) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} {{ $labels.rank }} died {{ $value }} times in 15 minutes."

      - alert: KVBusRankNotReady
        expr: kvbus_rank_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} {{ $labels.rank }} is not ready. `kvbus ps` says why."

  - name: kvbus-rooms
    rules:
      # Aborts are left out: they are mostly clients that hung up.
      - alert: KVBusTransfersFailing
        expr: >-
          sum by (role, name) (rate(kvbus_transfers_total{outcome="failed"}[5m]))
          / sum by (role, name) (rate(kvbus_transfers_total{outcome!="aborted"}[5m])) > 0.05
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the rooms of {{ $labels.name }} fail."

      - alert: KVBusTimeouts
        expr: sum by (role, name, phase) (increase(kvbus_timeouts_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Rooms of {{ $labels.name }} ran into the {{ $labels.phase }} timeout."

      - alert: KVBusRoomStuck
        expr: kvbus_oldest_room_age_seconds > 60
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.name }} has had a room open for {{ $value | humanizeDuration }}.
            `kvbus ps` names it, and `kvbus why` says what it waits for.

      - alert: KVBusPagesFenced
        expr: kvbus_fenced_pages > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} holds {{ $value }} pages that a lost write may still reach."

      - alert: KVBusTransportFellBack
        expr: sum by (role, name) (increase(kvbus_transport_fallbacks_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} passed over a failed transport. `kvbus ps --json` says why."

  - name: kvbus-bus
    rules:
      - alert: KVBusBusUnstable
        expr: sum by (role, name, rank) (increase(kvbus_bus_reconnects_total[10m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} {{ $labels.rank }} keeps losing NATS."

      - alert: KVBusMessagesRejected
        expr: sum by (role, name) (rate(kvbus_rejected_messages_total[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} keeps getting messages that are unreadable or out of turn."

  - name: kvbus-services
    rules:
      - alert: KVBusGatewayErrors
        expr: >-
          sum(rate(kvbus_gateway_requests_total{status=~"5.."}[5m]))
          / sum(rate(kvbus_gateway_requests_total[5m])) > 0.05
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 5xx."

      - alert: KVBusGatewayOverloaded
        expr: >-
          sum(rate(kvbus_gateway_requests_total{status="429"}[5m]))
          / sum(rate(kvbus_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429. Add workers."

      - alert: KVBusMetricsLostBus
        expr: kvbus_metrics_bus_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: The metrics service can't hear NATS, so no rank is being watched.

      - alert: KVBusScrapeFailing
        expr: up{job=~"kvbus-.*"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus can't scrape {{ $labels.instance }}."
