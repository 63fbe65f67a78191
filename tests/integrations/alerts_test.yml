# Run by test_prometheus.py, with a copy of the rules beside it.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: dead letters alert when they appear, and not for ever
    interval: 1m
    input_series:
      - {series: 'forebay_dead_total{batcher="orders"}', values: 0x14 3x30}
      - {series: 'forebay_dead_total{batcher="clean"}', values: 0x45}
    alert_rule_test:
      - {eval_time: 14m, alertname: ForebayDeadLetters}
      - eval_time: 16m
        alertname: ForebayDeadLetters
        exp_alerts: &dead
          - exp_labels: {batcher: orders, severity: warning}
            exp_annotations: {summary: "orders has set items aside. See why with: forebay dead list DIR"}
      - {eval_time: 30m, alertname: ForebayDeadLetters}

  - name: dead letters from before the first scrape
    interval: 1m
    input_series:
      - {series: 'forebay_dead_total{batcher="orders"}', values: _x5 3x30}
    alert_rule_test:
      - {eval_time: 6m, alertname: ForebayDeadLetters, exp_alerts: *dead}
      - {eval_time: 20m, alertname: ForebayDeadLetters}

  - name: dead letters that an earlier process stored, until they are retried
    interval: 1m
    input_series:
      - {series: 'forebay_stored_dead_letters{batcher="orders"}', values: 201x40 0x5}
      - {series: 'forebay_stored_dead_letters{batcher="clean"}', values: 0x45}
    alert_rule_test:
      - eval_time: 40m
        alertname: ForebayStoredDeadLetters
        exp_alerts:
          - exp_labels: {batcher: orders, severity: warning}
            exp_annotations: {summary: orders has 201 dead letters to retry or purge. Its log says where}
      - {eval_time: 42m, alertname: ForebayStoredDeadLetters}

  - name: old items, but not a short stall
    interval: 1m
    input_series:
      - {series: 'forebay_oldest_age_seconds{batcher="orders"}', values: 0+60x6 0x5}
      - {series: 'forebay_oldest_age_seconds{batcher="hiccup"}', values: 0 0 0 0 90 0x5}
    alert_rule_test:
      - {eval_time: 3m, alertname: ForebayOldItems}
      - eval_time: 4m
        alertname: ForebayOldItems
        exp_alerts:
          - exp_labels: {batcher: orders, severity: critical}
            exp_annotations: {summary: orders has held an item for 4m 0s}
      - {eval_time: 8m, alertname: ForebayOldItems}

  - name: a broken destination, but not one that is being retried
    interval: 1m
    input_series:
      - {series: 'forebay_health{batcher="orders",state="broken"}', values: 0x2 1x5}
      - {series: 'forebay_health{batcher="orders",state="retrying"}', values: 1x2 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: ForebayBroken}
      - eval_time: 5m
        alertname: ForebayBroken
        exp_alerts:
          - exp_labels: {batcher: orders, state: broken, severity: critical}
            exp_annotations: {summary: orders cannot write until someone mends the cause. See its log}

  - name: a destination that refuses everything has one alert, which names the cause
    interval: 1m
    input_series:
      - {series: 'forebay_health{batcher="orders",state="broken"}', values: 0x2 1x5}
      - {series: 'forebay_refusing{batcher="orders"}', values: 0x2 1x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: ForebayEverythingRefused}
      - {eval_time: 5m, alertname: ForebayBroken}
      - eval_time: 5m
        alertname: ForebayEverythingRefused
        exp_alerts:
          - exp_labels: {batcher: orders, severity: critical}
            exp_annotations: {summary: The destination of orders refuses every item. Check what has changed there}

  - name: a stalled call, suspects that stay, and an item out of order
    interval: 1m
    input_series:
      - {series: 'forebay_health{batcher="orders",state="stalled"}', values: 0x2 1x30}
      - {series: 'forebay_suspects{batcher="orders"}', values: 0x2 3x30}
      - {series: 'forebay_suspects{batcher="brief"}', values: 0x7 1 1 0x20}
      - {series: 'forebay_out_of_order_total{batcher="orders"}', values: 0x2 1x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: ForebayStalled}
      - {eval_time: 2m, alertname: ForebayOutOfOrder}
      - {eval_time: 5m, alertname: ForebaySuspects}
      - eval_time: 5m
        alertname: ForebayStalled
        exp_alerts:
          - exp_labels: {batcher: orders, state: stalled, severity: critical}
            exp_annotations: {summary: A sink call of orders has not returned}
      - eval_time: 9m
        alertname: ForebaySuspects
        exp_alerts:
          - exp_labels: {batcher: orders, severity: warning}
            exp_annotations: {summary: orders holds 3 items that failed alone. See its log}
      - eval_time: 5m
        alertname: ForebayOutOfOrder
        exp_alerts:
          - exp_labels: {batcher: orders, severity: info}
            exp_annotations: {summary: "orders wrote an item early, to test whether its sink was back"}
      - {eval_time: 20m, alertname: ForebayOutOfOrder}

  - name: refusals that last, but not one burst
    interval: 1m
    input_series:
      - {series: 'forebay_rejected_total{batcher="orders"}', values: 0x10}
      - {series: 'forebay_timed_out_total{batcher="orders"}', values: 0+1x10}
      - {series: 'forebay_rejected_total{batcher="burst"}', values: 0x5 500x5}
      - {series: 'forebay_timed_out_total{batcher="burst"}', values: 0x10}
      - {series: 'forebay_channel_rejected_total{channel="jobs"}', values: 0+9x10}
      - {series: 'forebay_channel_timed_out_total{channel="jobs"}', values: 0x10}
      - {series: 'forebay_executor_rejected_total{executor="pool"}', values: 0+9x10}
      - {series: 'forebay_executor_timed_out_total{executor="pool"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: ForebayRefusals}
      - eval_time: 7m
        alertname: ForebayRefusals
        exp_alerts:
          - exp_labels: {batcher: orders, severity: warning}
            exp_annotations: {summary: orders keeps refusing items because it is full}
          - exp_labels: {channel: jobs, severity: warning}
            exp_annotations: {summary: jobs keeps refusing items because it is full}
          - exp_labels: {executor: pool, severity: warning}
            exp_annotations: {summary: pool keeps refusing items because it is full}

  - name: drops, and a broadcast receiver that lags
    interval: 1m
    input_series:
      - {series: 'forebay_dropped_total{batcher="samples"}', values: 0x14 40x30}
      - {series: 'forebay_channel_dropped_total{channel="frames"}', values: 0x14 40x30}
      - {series: 'forebay_channel_dropped_total{channel="prices"}', values: 0x14 40x30}
      - {series: 'forebay_channel_missed_total{channel="prices"}', values: 0x14 40x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: ForebayDrops}
      - {eval_time: 14m, alertname: ForebayLag}
      - eval_time: 16m
        alertname: ForebayDrops
        exp_alerts:
          - exp_labels: {batcher: samples, severity: warning}
            exp_annotations: {summary: samples was full and has dropped items}
          - exp_labels: {channel: frames, severity: warning}
            exp_annotations: {summary: frames was full and has dropped items}
      - eval_time: 16m
        alertname: ForebayLag
        exp_alerts:
          - exp_labels: {channel: prices, severity: warning}
            exp_annotations: {summary: A receiver of prices fell behind and missed values}
      - {eval_time: 30m, alertname: ForebayDrops}
      - {eval_time: 30m, alertname: ForebayLag}

  - name: a worker that is down, and figures that cannot be shared
    interval: 1m
    input_series:
      - {series: 'forebay_unattended{batcher="orders"}', values: 0x2 12x5}
      - {series: 'forebay_unattended{batcher="unused"}', values: 0x8}
      - {series: 'forebay_metrics_up{instance="web:8000"}', values: 1x2 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: ForebayWorkerDown}
      - {eval_time: 2m, alertname: ForebayMetricsDown}
      - eval_time: 5m
        alertname: ForebayWorkerDown
        exp_alerts:
          - exp_labels: {batcher: orders, severity: critical}
            exp_annotations: {summary: orders holds 12 items in a process that has no worker}
      - eval_time: 6m
        alertname: ForebayMetricsDown
        exp_alerts:
          - exp_labels: {instance: "web:8000", severity: warning}
            exp_annotations: {summary: "The workers of web:8000 cannot share their figures. See their log"}
