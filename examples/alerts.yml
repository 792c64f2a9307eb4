# Prometheus alert rules. List this file under rule_files, and scrape RESILIENT_TF_PROMETHEUS_PORT on the chief.
groups:
  - name: resilient_tf
    rules:
      - alert: TrainingHeldUp
        expr: resilient_tf_outage_seconds > 120
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.task }} has waited for another task for {{ $value | humanizeDuration }}."
      - alert: TaskAway
        expr: time() - resilient_tf_away_since_timestamp_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.away }} has not answered for {{ $value | humanizeDuration }}."
      # The metric goes with its process, so a dead chief shows only in its past. A finished one looks the same.
      - alert: TaskSilent
        expr: time() - max_over_time(resilient_tf_last_event_timestamp_seconds[1h]) > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} has reported nothing for {{ $value | humanizeDuration }}."
      - alert: SavesFail
        expr: increase(resilient_tf_failed_saves_total[30m]) > 0 and increase(resilient_tf_checkpoints_total[30m]) == 0
        labels: {severity: page}
        annotations:
          summary: "Every save of {{ $labels.task }} has failed for half an hour."
      - alert: SnapshotsOld
        expr: resilient_tf_snapshot_age_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: "A lost parameter server would cost {{ $value | humanizeDuration }} of work."
