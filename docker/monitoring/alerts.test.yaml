# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 30s

tests:
  - name: a healthy fleet, and faults that pass by themselves, raise nothing
    interval: 30s
    input_series:
      - { series: 'snowshed_feed_state{job="shop", state="live"}', values: 0 0 1x30 }
      - { series: 'snowshed_feed_state{job="shop", state="starting"}', values: 1 1 0x30 }
      - { series: 'snowshed_feed_state{job="proxy", state="off"}', values: 1x32 }
      - { series: 'snowshed_feed_retained_wal_bytes{job="shop"}', values: 0 9e8x4 4096x26 }
      - { series: 'snowshed_breaker_open{job="shop", route="p:{id}"}', values: 0 1 0x30 }
      - { series: 'snowshed_loads_shed_total{job="shop", route="p:{id}"}', values: 0 0 500x30 }
      - { series: 'snowshed_redis_up{job="shop"}', values: 1 0 1x30 }
      - { series: 'snowshed_problems{job="shop", kind="loads"}', values: 0 1 1 1 0x28 }
      - { series: 'snowshed_problems{job="canary", kind="rollout"}', values: 1x32 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[15m])
        eval_time: 15m
        exp_samples: []

  - name: a fleet whose feed is stale or never started raises one alert
    interval: 30s
    input_series:
      - { series: 'snowshed_feed_state{job="shop", pod="a", state="stale"}', values: 1x10 }
      - { series: 'snowshed_feed_state{job="shop", pod="b", state="starting"}', values: 1x10 }
      - { series: 'snowshed_feed_state{job="shop", pod="c", state="live"}', values: 1x10 }
    alert_rule_test:
      - alertname: SnowshedFeedStale
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: "Sidecars not following Postgres's changes: 2"
              description: Eventual routes may be stale. See problems in /status, or run snowshed check.

  - name: a problem that lasts raises one alert for its kind
    interval: 1m
    input_series:
      - { series: 'snowshed_problems{job="shop", pod="a", kind="unfollowed"}', values: 3x60 }
      - { series: 'snowshed_problems{job="shop", pod="b", kind="unfollowed"}', values: 3x60 }
      - { series: 'snowshed_problems{job="shop", pod="b", kind="filter"}', values: 0x60 }
      - { series: 'snowshed_problems{job="shop", pod="b", kind="rollout"}', values: 1x60 }
    alert_rule_test:
      - alertname: SnowshedUnprotected
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: shop, kind: unfollowed, severity: warning }
            exp_annotations:
              summary: "Sidecars with a problem of the kind unfollowed: 2"
              description: A promise is not being kept. See problems in /status for the cause and the remedy.
      - alertname: SnowshedRolloutStuck
        eval_time: 1h
        exp_alerts:
          - exp_labels: { job: shop, severity: warning }
            exp_annotations:
              summary: "Sidecars with a route that others lack: 1"
              description: Its values last a second, or its fills are not all guarded. Finish the rollout, or undo it.

  - name: every sidecar reports the same slot, which counts once
    interval: 30s
    input_series:
      - { series: 'snowshed_feed_retained_wal_bytes{job="shop", pod="a"}', values: 629145600x12 }
      - { series: 'snowshed_feed_retained_wal_bytes{job="shop", pod="b"}', values: 629145600x12 }
    alert_rule_test:
      - alertname: SnowshedWalRetained
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: shop, severity: warning }
            exp_annotations:
              summary: The replication slot holds back 600MiB of WAL
              description: Postgres's disk is filling. Look for a long transaction or a stalled feed.

  - name: a breaker that keeps reopening counts as open
    interval: 30s
    input_series:
      - { series: 'snowshed_breaker_open{job="shop", route="p:{id}"}', values: 1 0 1 0 1 0 }
      - { series: 'snowshed_breaker_open{job="shop", route="q:{id}"}', values: 0x5 }
    alert_rule_test:
      - alertname: SnowshedBreakerOpen
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: shop, route: "p:{id}", severity: critical }
            exp_annotations:
              summary: Loads for p:{id} keep failing
              description: Misses get a stale value, the fallback or TRYAGAIN. Run snowshed explain on a key.

  - name: steady shedding names its route
    interval: 30s
    input_series:
      - { series: 'snowshed_loads_shed_total{job="shop", route="p:{id}"}', values: 0+30x14 }
      - { series: 'snowshed_loads_shed_total{job="shop", route="q:{id}"}', values: 7x14 }
    alert_rule_test:
      - alertname: SnowshedShedding
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: shop, route: "p:{id}", severity: warning }
            exp_annotations:
              summary: Loads for p:{id} are being refused
              description: Find the cause of the misses with snowshed top, or raise max_queries_per_second.

  - name: one sidecar cut off from Redis is enough
    interval: 30s
    input_series:
      - { series: 'snowshed_redis_up{job="shop", pod="a"}', values: 0x4 }
      - { series: 'snowshed_redis_up{job="shop", pod="b"}', values: 1x4 }
    alert_rule_test:
      - alertname: SnowshedRedisDown
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: "Sidecars that cannot reach Redis: 1"
              description: Routed reads come from Postgres, within the budget. Other commands fail.
