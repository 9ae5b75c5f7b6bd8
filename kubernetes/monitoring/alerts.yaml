# A plain Prometheus rule file. The kustomization ships it in a ConfigMap, to be mounted and named in `rule_files`.
groups:
  - name: firstlight
    rules:
      - alert: FirstlightServerDown
        expr: absent(firstlight_champions)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No Firstlight server answers Prometheus, so the slot may be empty.
          runbook: docs/runbook.md#firstlightserverdown
      - alert: FirstlightServerErrors
        expr: >-
          sum(rate(firstlight_request_seconds_count{status=~"5.."}[5m]))
          / sum(rate(firstlight_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Over 1% of requests fail.
          runbook: docs/runbook.md#firstlightservererrors
      - alert: FirstlightSlotSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (le) (rate(firstlight_request_seconds_bucket{route="/v1/recommend"}[5m]))) > 0.1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: One recommendation in a hundred takes over 100 ms.
          runbook: docs/runbook.md#firstlightslotslow
      - alert: FirstlightSlotEmpty
        expr: >-
          (sum(rate(firstlight_served_total[15m])) or vector(0))
          / sum(rate(firstlight_slots_total[15m])) < 0.8
        for: 15m
        labels: {severity: page}
        annotations:
          summary: Over a fifth of slots go unfilled.
          runbook: docs/runbook.md#firstlightslotempty
      - alert: FirstlightStageFailing
        expr: sum by (reason) (rate(firstlight_fallbacks_total{reason=~".*_(failed|unavailable)"}[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Requests fall back because of {{ $labels.reason }}.
          runbook: docs/runbook.md#firstlightstagefailing
      - alert: FirstlightFeedLagging
        expr: min(firstlight_log_lag_seconds) > 2 * 3600
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No event has come for {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#firstlightfeedlagging
      - alert: FirstlightTrainingStopped
        expr: max by (check) (firstlight_check_failed) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The data check {{ $labels.check }} has stopped training. Users get the last good models.
          runbook: docs/runbook.md#firstlighttrainingstopped
      - alert: FirstlightDataWarning
        expr: max by (check) (firstlight_check_warned{check!="events.late_items"}) > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: The data check {{ $labels.check }} warns. Training goes on.
          runbook: docs/runbook.md#firstlightdatawarning
      - alert: FirstlightNoChampion
        expr: max(firstlight_champions) == 0
        for: 1d
        labels: {severity: ticket}
        annotations:
          summary: No model has been promoted, so the bandit fills the slot alone.
          runbook: docs/runbook.md#firstlightnochampion
      - alert: FirstlightModelStale
        expr: >-
          min by (model) (firstlight_model_age_seconds{model="realtime"}) > 12 * 3600
          or min by (model) (firstlight_model_age_seconds{model=~"two_tower|ranker"}) > 3 * 86400
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The {{ $labels.model }} champion is {{ $value | humanizeDuration }} old.
          runbook: docs/runbook.md#firstlightmodelstale
      - alert: FirstlightIndexStale
        expr: min by (model) (firstlight_index_age_seconds{model=~"two_tower|realtime"}) > 6 * 3600
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The {{ $labels.model }} index is {{ $value | humanizeDuration }} old.
          runbook: docs/runbook.md#firstlightindexstale
      - alert: FirstlightGateRefusing
        expr: >-
          max by (model) (sum without (verdict) (increase(firstlight_verdicts_total{verdict!="pass"}[3d]))) > 2.5
          unless max by (model) (increase(firstlight_verdicts_total{verdict="pass"}[3d])) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The gate has judged three versions of {{ $labels.model }} in three days, and passed none.
          runbook: docs/runbook.md#firstlightgaterefusing
      - alert: FirstlightGateAlert
        expr: max by (alert) (firstlight_gate_alert) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The gate raised {{ $labels.alert }}. The console gives its message.
          runbook: docs/runbook.md#firstlightgatealert
      - alert: FirstlightPromotionHeld
        expr: max by (model) (firstlight_promotion_held) > 0
        for: 1d
        labels: {severity: ticket}
        annotations:
          summary: Promotions of {{ $labels.model }} have been on hold for a day.
          runbook: docs/runbook.md#firstlightpromotionheld
