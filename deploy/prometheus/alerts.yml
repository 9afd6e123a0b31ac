groups:
  - name: kvbus-ranks
    rules:
      # The server of each instance of ranks, which in vLLM has a random name. An instance with no
      # agent stands for itself. The alerts and the dashboard name servers through this.
      - record: kvbus:server
        expr: >-
          topk by (role, name)
          (1, group by (role, name, server) (last_over_time(kvbus_server_instance[15m])))
          or on (role, name) label_replace(
          group by (role, name) (last_over_time(kvbus_rank_up[15m])), "server", "$1", "name", "(.*)")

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
        expr: >-
          (max by (role, name, rank) (kvbus_rank_up) == 0 and on () kvbus_metrics_bus_up == 1)
          * on (role, name) group_left (server) kvbus:server
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.server }} {{ $labels.rank }} stopped reporting, and did not close."

      - alert: KVBusRankCrashing
        expr: >-
          (count by (role, name, rank) (last_over_time(kvbus_rank_up[15m]) == 0) >= 3)
          * on (role, name) group_left (server) kvbus:server
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} {{ $labels.rank }} died {{ $value }} times in 15 minutes."

      - alert: KVBusRankNotReady
        expr: >-
          (kvbus_rank_ready == 0)
          * on (role, name) group_left (server) kvbus:server
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} {{ $labels.rank }} is not ready. `kvbus ps` says why."

  - name: kvbus-rooms
    rules:
      # Aborts are left out: they are mostly clients that hung up.
      - alert: KVBusTransfersFailing
        expr: >-
          (sum by (role, name) (rate(kvbus_transfers_total{outcome="failed"}[5m]))
          / sum by (role, name) (rate(kvbus_transfers_total{outcome!="aborted"}[5m])) > 0.05)
          * on (role, name) group_left (server) kvbus:server
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the rooms of {{ $labels.server }} fail."

      - alert: KVBusTimeouts
        expr: >-
          (sum by (role, name, phase) (increase(kvbus_timeouts_total[5m])) > 0)
          * on (role, name) group_left (server) kvbus:server
        labels: { severity: warning }
        annotations:
          summary: "Rooms of {{ $labels.server }} ran into the {{ $labels.phase }} timeout."

      - alert: KVBusRoomStuck
        expr: >-
          (kvbus_oldest_room_age_seconds > 60)
          * on (role, name) group_left (server) kvbus:server
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.server }} has had a room open for {{ $value | humanizeDuration }}.
            `kvbus ps` names it, and `kvbus why` says what it waits for.

      - alert: KVBusPagesFenced
        expr: >-
          (kvbus_fenced_pages > 0)
          * on (role, name) group_left (server) kvbus:server
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} holds {{ $value }} pages that a lost write may still reach."

      - alert: KVBusTransportFellBack
        expr: >-
          (sum by (role, name) (increase(kvbus_transport_fallbacks_total[10m])) > 0)
          * on (role, name) group_left (server) kvbus:server
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} passed over a failed transport. `kvbus ps --json` says why."

  - name: kvbus-bus
    rules:
      - alert: KVBusBusUnstable
        expr: >-
          (sum by (role, name, rank) (increase(kvbus_bus_reconnects_total[10m])) >= 3)
          * on (role, name) group_left (server) kvbus:server
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} {{ $labels.rank }} keeps losing NATS."

      - alert: KVBusMessagesRejected
        expr: >-
          (sum by (role, name) (rate(kvbus_rejected_messages_total[2m])) > 0)
          * on (role, name) group_left (server) kvbus:server
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} keeps getting messages that are unreadable or out of turn."

  - name: kvbus-servers
    rules:
      - alert: KVBusServerLost
        expr: max by (role, server) (kvbus_server_up) == 0 and on () kvbus_metrics_bus_up == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.role }} {{ $labels.server }} is dead or frozen, or has lost NATS."

      - alert: KVBusServerUnreachable
        expr: >-
          min by (role, server) (kvbus_gateway_server_up) == 0
          unless on (role, server) kvbus_server_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "A gateway can't reach {{ $labels.role }} {{ $labels.server }}."

      # A failed room counts on both sides. The gateway counts it against the one at fault.
      - alert: KVBusServerFailing
        expr: >-
          sum by (role, server) (rate(kvbus_gateway_server_attempts_total{outcome="failed"}[1m]))
          / sum by (role, server) (rate(kvbus_gateway_server_attempts_total[1m])) > 0.1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.role }} {{ $labels.server }} fails {{ $value | humanizePercentage }} of its
            requests. The gateway's log has the reasons.

      - record: kvbus:prefill_seconds
        expr: >-
          sum by (role, server) (rate(kvbus_gateway_server_prefill_seconds_sum[1m]))
          / (sum by (role, server) (rate(kvbus_gateway_server_prefill_seconds_count[1m])) > 0)

      - alert: KVBusPrefillSlow
        expr: kvbus:prefill_seconds > scalar(clamp(3 * min(kvbus:prefill_seconds), 1, 20))
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: "prefill {{ $labels.server }} takes {{ $value | humanizeDuration }} a request."

      - alert: KVBusPoolFull
        expr: max by (role, server) (kvbus_server_kv_usage_ratio) > 0.95
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The KV pool of {{ $labels.role }} {{ $labels.server }} is full."

      - alert: KVBusHandOffMissing
        expr: >-
          sum by (role, server)
          (increase(kvbus_gateway_server_attempts_total{outcome="no_hand_off"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: >-
            prefill {{ $labels.server }} keeps no KV, so decodes compute its prompts again.
            Check its --kv-transfer-config.

      # An engine sends nothing of an answer that is not streamed, so that gets longer.
      - alert: KVBusRequestsHung
        expr: >-
          max by (role, server) (kvbus_gateway_server_silence_seconds > 60
          or kvbus_gateway_server_oldest_request_age_seconds > 1800)
        labels: { severity: critical }
        annotations:
          summary: >-
            A request has waited {{ $value | humanizeDuration }} for
            {{ $labels.role }} {{ $labels.server }}.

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
