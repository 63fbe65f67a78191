# Prometheus alert rules for forebay. Copy this file, and tune the ages and durations to your service.
groups:
  - name: forebay
    rules:
      # increase() misses what a series already holds when it is first scraped. The second half catches that.
      - alert: ForebayDeadLetters
        expr: >
          increase(forebay_dead_total[10m]) > 0
          or (forebay_dead_total > 0 unless last_over_time(forebay_dead_total[1h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.batcher }} has set items aside. See why with: forebay dead list DIR"

      # This one lasts until they are retried or purged, and finds those that a process stored as it ended.
      - alert: ForebayStoredDeadLetters
        expr: forebay_stored_dead_letters > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.batcher }} has {{ $value }} dead letters to retry or purge. Its log says where"

      - alert: ForebayOldItems
        expr: forebay_oldest_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.batcher }} has held an item for {{ $value | humanizeDuration }}"

      - alert: ForebayBroken
        expr: forebay_health{state="broken"} == 1 unless ignoring(state) forebay_refusing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.batcher }} cannot write until someone mends the cause. See its log"

      - alert: ForebayEverythingRefused
        expr: forebay_refusing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The destination of {{ $labels.batcher }} refuses every item. Check what has changed there"

      - alert: ForebayStalled
        expr: forebay_health{state="stalled"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A sink call of {{ $labels.batcher }} has not returned"

      - alert: ForebaySuspects
        expr: forebay_suspects > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.batcher }} holds {{ $value }} items that failed alone. See its log"

      - alert: ForebayOutOfOrder
        expr: >
          increase(forebay_out_of_order_total[10m]) > 0
          or (forebay_out_of_order_total > 0 unless last_over_time(forebay_out_of_order_total[1h] offset 10m))
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.batcher }} wrote an item early, to test whether its sink was back"

      - alert: ForebayRefusals
        expr: >
          rate(forebay_rejected_total[2m]) + rate(forebay_timed_out_total[2m]) > 0
          or rate(forebay_channel_rejected_total[2m]) + rate(forebay_channel_timed_out_total[2m]) > 0
          or rate(forebay_executor_rejected_total[2m]) + rate(forebay_executor_timed_out_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.batcher $labels.channel $labels.executor }} keeps refusing items because it is full"

      # A broadcast channel overwrites by design, and has ForebayLag instead.
      - alert: ForebayDrops
        expr: >
          increase(forebay_dropped_total[10m]) > 0
          or (forebay_dropped_total > 0 unless last_over_time(forebay_dropped_total[1h] offset 10m))
          or (increase(forebay_channel_dropped_total[10m]) > 0 unless forebay_channel_missed_total)
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.batcher $labels.channel }} was full and has dropped items"

      - alert: ForebayLag
        expr: increase(forebay_channel_missed_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A receiver of {{ $labels.channel }} fell behind and missed values"

      - alert: ForebayWorkerDown
        expr: forebay_unattended > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.batcher }} holds {{ $value }} items in a process that has no worker"

      - alert: ForebayMetricsDown
        expr: forebay_metrics_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.instance }} cannot share their figures. See their log"
