# Alerts are per scrape job, so a fleet raises one and not one for each pod.
groups:
  - name: snowshed
    rules:
      - alert: SnowshedFeedStale
        # A feed that never starts is as blind as one that has fallen behind.
        expr: sum by (namespace, job) (snowshed_feed_state{state=~"stale|starting"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Sidecars not following Postgres's changes: {{ $value }}"
          description: Eventual routes may be stale. See problems in /status, or run snowshed check.

      - alert: SnowshedUnprotected
        # The feed has an alert of its own, and a rollout has longer.
        expr: count by (namespace, job, kind) (snowshed_problems{kind!~"feed|rollout"} > 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Sidecars with a problem of the kind {{ $labels.kind }}: {{ $value }}"
          description: A promise is not being kept. See problems in /status for the cause and the remedy.

      - alert: SnowshedRolloutStuck
        expr: count by (namespace, job) (snowshed_problems{kind="rollout"} > 0)
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Sidecars with a route that others lack: {{ $value }}"
          description: Its values last a second, or its fills are not all guarded. Finish the rollout, or undo it.

      - alert: SnowshedWalRetained
        # Half of a max_slot_wal_keep_size of 1GB. Keep it below yours.
        expr: max by (namespace, job) (snowshed_feed_retained_wal_bytes) > 512 * 1024 * 1024
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The replication slot holds back {{ $value | humanize1024 }}B of WAL"
          description: Postgres's disk is filling. Look for a long transaction or a stalled feed.

      - alert: SnowshedBreakerOpen
        # The window bridges the moments in which the breaker tries Postgres again.
        expr: max by (namespace, job, route) (max_over_time(snowshed_breaker_open[1m])) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Loads for {{ $labels.route }} keep failing"
          description: Misses get a stale value, the fallback or TRYAGAIN. Run snowshed explain on a key.

      - alert: SnowshedShedding
        expr: sum by (namespace, job, route) (rate(snowshed_loads_shed_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Loads for {{ $labels.route }} are being refused"
          description: Find the cause of the misses with snowshed top, or raise max_queries_per_second.

      - alert: SnowshedRedisDown
        expr: count by (namespace, job) (snowshed_redis_up == 0)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Sidecars that cannot reach Redis: {{ $value }}"
          description: Routed reads come from Postgres, within the budget. Other commands fail.
