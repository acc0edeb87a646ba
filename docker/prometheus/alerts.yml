# Every server repeats the one learner's onnstream_progressive_ figures, so they are averaged and never added up.
# The label `name` tells a named model's learner from that of `main`, which has none.
# Put your own copy's address in front of each runbook_url.
groups:
  - name: onnstream-model
    rules:
      - alert: OnnstreamStaleModel
        expr: max by (model) (onnstream_model_age_seconds unless onnstream_model_pinned == 1) > 300
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A server's model is more than five minutes old.
          runbook_url: docs/runbook.md#stale-model

      - alert: OnnstreamCalibrationOff
        # With fewer than 300 clicks, chance alone could move the ratio so far.
        expr: |
          avg by (model) (increase(onnstream_progressive_predicted_clicks_total[15m]))
            > 1.25 * avg by (model) (increase(onnstream_progressive_clicks_total[15m])) > 300
          or
          avg by (model) (increase(onnstream_progressive_clicks_total[15m]))
            > 1.25 * avg by (model) (increase(onnstream_progressive_predicted_clicks_total[15m])) > 300
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Predicted and observed clicks differ by more than a quarter.
          runbook_url: docs/runbook.md#calibration-off

      - alert: OnnstreamWorseThanConstant
        expr: avg by (model) (onnstream_progressive_normalized_entropy) > 1
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: The model's logloss is above that of a constant prediction.
          runbook_url: docs/runbook.md#worse-than-a-constant

      - alert: OnnstreamBreakerOpen
        expr: max by (model) (onnstream_progressive_hold{reason="breaker"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The click rate changed abruptly, and the learner is skipping the traffic.
          runbook_url: docs/runbook.md#breaker-open

      - alert: OnnstreamModelHeld
        expr: max by (model) (onnstream_progressive_hold{reason="warning"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A warning holds the served model at a version from before a change in the data.
          runbook_url: docs/runbook.md#model-held

      - alert: OnnstreamGateClosed
        expr: max by (model) (onnstream_progressive_hold{reason="gate"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: New snapshots fail their checks, and are not served.
          runbook_url: docs/runbook.md#gate-closed

      - alert: OnnstreamCvrUnfit
        # A young model's cvr is unfit too, and nobody bids on that yet.
        expr: |
          max by (model) (onnstream_progressive_conversion_unfit) == 1
          and min by (model) (min_over_time(onnstream_progressive_conversion_unfit[1d])) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: cvr was fit to bid on, and is now served as null.
          runbook_url: docs/runbook.md#cvr-unfit

  # A learner that works through a backlog can raise and clear a warning between two scrapes, so the counter counts too.
  - name: onnstream-data
    rules:
      - alert: OnnstreamRateShift
        expr: |
          max by (model, field) (onnstream_progressive_warning{kind="rate_shift"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="rate_shift"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: The same traffic suddenly clicks much more or less.
          runbook_url: docs/runbook.md#rate-shift

      - alert: OnnstreamSegmentShift
        expr: |
          max by (model, field) (onnstream_progressive_warning{kind="segment_shift"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="segment_shift"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: One large value of a field suddenly clicks much more or less.
          runbook_url: docs/runbook.md#segment-shift

      - alert: OnnstreamFieldMissing
        expr: |
          max by (model, field) (onnstream_progressive_warning{kind="field_missing"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="field_missing"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A field has gone empty, or has never had a value.
          runbook_url: docs/runbook.md#field-missing

      - alert: OnnstreamFieldUnknown
        expr: |
          max by (model, field) (onnstream_progressive_warning{kind="field_unknown"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="field_unknown"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A field's values have turned into ones never seen.
          runbook_url: docs/runbook.md#field-unknown

      - alert: OnnstreamTimeReversed
        expr: |
          max by (model, field) (onnstream_progressive_warning{kind="time_reversed"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="time_reversed"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Event time has run far backwards.
          runbook_url: docs/runbook.md#time-reversed

      - alert: OnnstreamManyRejected
        expr: |
          max by (model, field) (onnstream_progressive_warning{kind="rejected"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="rejected"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: A quarter of the events or more are rejected.
          runbook_url: docs/runbook.md#rejected-events

      - alert: OnnstreamFeedbackUnmatched
        expr: |
          max by (model, output) (onnstream_progressive_warning{kind="feedback_unmatched"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="feedback_unmatched"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Many clicks or conversions match nothing.
          runbook_url: docs/runbook.md#feedback-unmatched

      - alert: OnnstreamIdReused
        expr: |
          max by (model, output) (onnstream_progressive_warning{kind="id_reused"}) == 1
          or on (model)
          max by (model) (increase(onnstream_progressive_warnings_total{kind="id_reused"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: One ID stands on many impressions.
          runbook_url: docs/runbook.md#id-reused

      - alert: OnnstreamConversionShift
        # Also for a silent feed, unless its topic cannot be read: that has an alert of its own.
        expr: |
          (
            max by (model, name) (onnstream_progressive_warning{kind="conversion_shift"}) == 1
            or
            max by (model, name) (increase(onnstream_progressive_warnings_total{kind="conversion_shift"}[10m])) > 0
          )
          unless on (model, name) onnstream_learner_conversions_up == 0
        labels:
          severity: critical
        annotations:
          summary: The same clicks suddenly convert much more or less, or not at all.
          runbook_url: docs/runbook.md#conversion-shift

  - name: onnstream-pipeline
    rules:
      - alert: OnnstreamLearnerSilent
        # The youngest copy, so that one server cut off from the store does not blame the learner.
        expr: min by (model) (onnstream_progressive_age_seconds) > 300
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The learner has not reported for five minutes.
          runbook_url: docs/runbook.md#learner-silent

      - alert: OnnstreamBrokerUnreachable
        expr: max by (model, name) (onnstream_learner_broker_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The learner cannot reach the broker.
          runbook_url: docs/runbook.md#broker-unreachable

      - alert: OnnstreamRegistryUnreachable
        expr: max by (model, name) (onnstream_learner_registry_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The learner waits for the schema registry, or for a schema that it does not give.
          runbook_url: docs/runbook.md#registry-unreachable

      - alert: OnnstreamDeadLettersUnwritten
        expr: max by (model, name) (onnstream_learner_dead_letters_up) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The dead-letter topic takes no letters. Learning goes on.
          runbook_url: docs/runbook.md#dead-letters-are-not-written

      - alert: OnnstreamBlockedPartition
        # Not the count of partitions, since a healthy transactional producer nearly always has a transaction open.
        expr: max by (model, name) (onnstream_learner_blocked_seconds) > 300
        labels:
          severity: critical
        annotations:
          summary: The learner waits behind another producer's open transaction.
          runbook_url: docs/runbook.md#blocked-partition

      - alert: OnnstreamGrowingLag
        expr: |
          max by (model, name) (onnstream_learner_lag_seconds > 60 and deriv(onnstream_learner_lag_seconds[10m]) > 0)
          unless on (model, name) onnstream_learner_join_clicks_silent == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The learner is more than a minute behind, and falling further.
          runbook_url: docs/runbook.md#growing-lag

      - alert: OnnstreamRejectedEvents
        expr: |
          avg by (model) (sum without (reason) (rate(onnstream_progressive_rejected_total[5m])))
          > 0.01 * avg by (model) (rate(onnstream_progressive_events_total[5m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: More than one event in a hundred is rejected.
          runbook_url: docs/runbook.md#rejected-events

      - alert: OnnstreamSilentClickTopic
        expr: max by (model, name) (onnstream_learner_join_clicks_silent) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No clicks arrive, so the join waits and nothing is learned.
          runbook_url: docs/runbook.md#silent-click-topic

      - alert: OnnstreamConversionsUnreadable
        expr: |
          max by (model, name) (onnstream_learner_conversions_up) == 0
          unless on (model, name) onnstream_learner_broker_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The learner cannot read the topic of conversions.
          runbook_url: docs/runbook.md#conversions-unreadable

      - alert: OnnstreamLateClicks
        expr: |
          avg by (model) (rate(onnstream_progressive_join_clicks_total{outcome="late"}[15m]))
          > 0.05 * avg by (model) (
            sum without (outcome) (rate(onnstream_progressive_join_clicks_total{outcome=~"matched|late"}[15m]))
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: More than one click in twenty comes after its window has closed.
          runbook_url: docs/runbook.md#late-clicks

      - alert: OnnstreamHistoryUncounted
        # The count goes back to its checkpoint's after a crash, which increase() would take for a reset and a leap.
        expr: max by (model, name) (delta(onnstream_learner_history_uncounted_events_total[5m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: History has no room for the events that wait out its delay, so its counts are too low.
          runbook_url: docs/runbook.md#uncounted-events

      - alert: OnnstreamSnapshotFailures
        expr: sum by (model, name) (increase(onnstream_learner_snapshot_failures_total[10m])) > 2
        labels:
          severity: warning
        annotations:
          summary: The learner keeps failing to write to the store.
          runbook_url: docs/runbook.md#snapshot-failures

  - name: onnstream-serving
    rules:
      - alert: OnnstreamServerBehind
        # Also under a pin or a hold, which a server that is behind does not follow either.
        expr: |
          max by (model, instance) (onnstream_model_local_fault == 1 or onnstream_model_behind_seconds > 300)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A server cannot take up the snapshot that it should serve. Its log says why.
          runbook_url: docs/runbook.md#stale-model

      - alert: OnnstreamListedModelStale
        expr: |
          max by (model, name) (onnstream_listed_model_age_seconds unless onnstream_listed_model_pinned == 1) > 300
          or max by (model, name) (onnstream_listed_model_behind_seconds) > 300
          or min by (model, name) (onnstream_listed_model_loaded) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A model that requests may name is not loaded, or is more than five minutes old.
          runbook_url: docs/runbook.md#stale-model

      - alert: OnnstreamRequestErrors
        expr: |
          sum by (model) (rate(onnstream_predict_requests_total{code!="200"}[5m]))
          > 0.01 * sum by (model) (rate(onnstream_predict_requests_total[5m]))
          or
          sum by (model) (rate(onnstream_predict_batched_requests_total{code!="200"}[5m]))
          > 0.01 * sum by (model) (rate(onnstream_predict_batched_requests_total[5m]))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: More than one request in a hundred gets no prediction.
          runbook_url: docs/runbook.md#request-errors

      - alert: OnnstreamSlowRequests
        expr: histogram_quantile(0.99, sum by (model, le) (rate(onnstream_predict_seconds_bucket[5m]))) > 0.02
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: More than one request in a hundred takes over 20 ms.
          runbook_url: docs/runbook.md#slow-requests
