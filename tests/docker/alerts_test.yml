# For `promtool test rules`. In each case the model `ill` must raise the alert, and those that come close must not.
rule_files:
  - ../../docker/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: an old model raises an alert unless it is pinned
    interval: 1m
    input_series:
      - {series: 'onnstream_model_age_seconds{model="ill", instance="a"}', values: 0+60x40}
      - {series: 'onnstream_model_age_seconds{model="ill", instance="b"}', values: 5x40}
      - {series: 'onnstream_model_age_seconds{model="fresh"}', values: 290x40}
      - {series: 'onnstream_model_age_seconds{model="pinned"}', values: 0+60x40}
      - {series: 'onnstream_model_pinned{model="pinned"}', values: 1x40}
    promql_expr_test:
      - &firing
        expr: count by (alertname, model, name) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{alertname="OnnstreamStaleModel", model="ill"}', value: 1}]

  - name: a server that cannot take up a snapshot raises an alert, pinned or not, and one that is downloading does not
    interval: 1m
    input_series:
      - {series: 'onnstream_model_local_fault{model="ill", instance="a"}', values: 0x36 1x4}
      - {series: 'onnstream_model_local_fault{model="ill", instance="b"}', values: 0x40}
      - {series: 'onnstream_model_pinned{model="ill", instance="a"}', values: 1x40}
      - {series: 'onnstream_model_local_fault{model="ill-hung"}', values: 0x40}
      - {series: 'onnstream_model_behind_seconds{model="ill-hung"}', values: 0x30 0+60x9}
      - {series: 'onnstream_model_local_fault{model="brief"}', values: 0x39 1}
      - {series: 'onnstream_model_behind_seconds{model="downloading"}', values: 0x35 0+60x4}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamServerBehind", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamServerBehind", model="ill-hung"}', value: 1}

  - name: a listed model raises an alert while it is absent, behind, or old and not pinned
    interval: 1m
    input_series:
      - {series: 'onnstream_listed_model_age_seconds{model="ill", name="old"}', values: 0+60x40}
      - {series: 'onnstream_listed_model_age_seconds{model="ill", name="fresh"}', values: 290x40}
      - {series: 'onnstream_listed_model_loaded{model="ill", name="absent", instance="a"}', values: 0x40}
      - {series: 'onnstream_listed_model_loaded{model="ill", name="absent", instance="b"}', values: 1x40}
      - {series: 'onnstream_listed_model_behind_seconds{model="ill", name="behind"}', values: 0+60x40}
      - {series: 'onnstream_listed_model_loaded{model="starting", name="wide"}', values: 1x37 0x2}
      - {series: 'onnstream_listed_model_age_seconds{model="pinned", name="wide"}', values: 0+60x40}
      - {series: 'onnstream_listed_model_pinned{model="pinned", name="wide"}', values: 1x40}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamListedModelStale", model="ill", name="absent"}', value: 1}
          - {labels: '{alertname="OnnstreamListedModelStale", model="ill", name="behind"}', value: 1}
          - {labels: '{alertname="OnnstreamListedModelStale", model="ill", name="old"}', value: 1}

  - name: calibration is judged both ways, on enough clicks, which replicas do not multiply
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_predicted_clicks_total{model="ill"}', values: 0+100x40}
      - {series: 'onnstream_progressive_clicks_total{model="ill"}', values: 0x40}
      - {series: 'onnstream_progressive_predicted_clicks_total{model="ill-low"}', values: 0+70x40}
      - {series: 'onnstream_progressive_clicks_total{model="ill-low"}', values: 0+100x40}
      - {series: 'onnstream_progressive_predicted_clicks_total{model="near"}', values: 0+120x40}
      - {series: 'onnstream_progressive_clicks_total{model="near"}', values: 0+100x40}
      - {series: 'onnstream_progressive_predicted_clicks_total{model="few", instance="a"}', values: 0+15x40}
      - {series: 'onnstream_progressive_predicted_clicks_total{model="few", instance="b"}', values: 0+15x40}
      - {series: 'onnstream_progressive_clicks_total{model="few", instance="a"}', values: 0+5x40}
      - {series: 'onnstream_progressive_clicks_total{model="few", instance="b"}', values: 0+5x40}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamCalibrationOff", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamCalibrationOff", model="ill-low"}', value: 1}

  - name: only a lasting loss to the constant raises an alert
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_normalized_entropy{model="ill"}', values: 1.05x40}
      - {series: 'onnstream_progressive_normalized_entropy{model="weak"}', values: 0.99x40}
      - {series: 'onnstream_progressive_normalized_entropy{model="brief"}', values: 0.8x30 1.05x10}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamWorseThanConstant", model="ill"}', value: 1}]

  - name: the breaker and the gate raise alerts, and a pin does not
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_hold{model="ill", reason="breaker"}', values: 0x30 1x10}
      - {series: 'onnstream_progressive_hold{model="ill", reason="gate"}', values: 0x30 1x10}
      - {series: 'onnstream_progressive_hold{model="well", reason="breaker"}', values: 1x30 0x10}
      - {series: 'onnstream_progressive_hold{model="well", reason="gate"}', values: 0x38 1x2}
      - {series: 'onnstream_progressive_hold{model="well", reason="pin"}', values: 1x40}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamBreakerOpen", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamGateClosed", model="ill"}', value: 1}

  - name: rate_shift raises its alert while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="rate_shift"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="rate_shift"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="rate_shift"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="rate_shift"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamRateShift", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamRateShift", model="ill-unseen"}', value: 1}

  - name: segment_shift raises its alert while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="segment_shift", field="site"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="segment_shift"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="segment_shift", field="site"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="segment_shift"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamSegmentShift", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamSegmentShift", model="ill-unseen"}', value: 1}

  - name: field_missing raises its alert while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="field_missing", field="site"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="field_missing"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="field_missing", field="site"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="field_missing"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamFieldMissing", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamFieldMissing", model="ill-unseen"}', value: 1}

  - name: field_unknown raises its alert while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="field_unknown", field="site"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="field_unknown"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="field_unknown", field="site"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="field_unknown"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamFieldUnknown", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamFieldUnknown", model="ill-unseen"}', value: 1}

  - name: time_reversed raises its alert while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="time_reversed"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="time_reversed"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="time_reversed"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="time_reversed"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamTimeReversed", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamTimeReversed", model="ill-unseen"}', value: 1}

  - name: rejected raises its alert while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="rejected", field="price"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="rejected"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="rejected", field="price"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="rejected"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamManyRejected", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamManyRejected", model="ill-unseen"}', value: 1}

  - name: feedback_unmatched raises its alert for either output while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="feedback_unmatched", output="ctr"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warning{model="ill", kind="feedback_unmatched", output="cvr"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warnings_total{model="ill", kind="feedback_unmatched"}', values: 0x10 1x25 2x4}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="feedback_unmatched"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="feedback_unmatched", output="ctr"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="feedback_unmatched"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamFeedbackUnmatched", model="ill"}', value: 2}
          - {labels: '{alertname="OnnstreamFeedbackUnmatched", model="ill-unseen"}', value: 1}

  - name: id_reused raises its alert for either output while it stands, and for a while if no scrape saw it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="id_reused", output="ctr"}', values: 0x10 1x30}
      - {series: 'onnstream_progressive_warning{model="ill", kind="id_reused", output="cvr"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warnings_total{model="ill", kind="id_reused"}', values: 0x10 1x25 2x4}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="id_reused"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="id_reused", output="ctr"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="id_reused"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamIdReused", model="ill"}', value: 2}
          - {labels: '{alertname="OnnstreamIdReused", model="ill-unseen"}', value: 1}

  - name: conversion_shift raises one alert, also for a silent feed whose cvr is held
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_warning{model="ill", kind="conversion_shift", output="cvr"}', values: 0x33 1x7}
      - {series: 'onnstream_progressive_warnings_total{model="ill", kind="conversion_shift"}', values: 0x33 1x7}
      - {series: 'onnstream_progressive_conversion_silent{model="ill"}', values: 0x33 1x7}
      - {series: 'onnstream_progressive_conversion_held{model="ill"}', values: 0x33 1x7}
      - {series: 'onnstream_learner_conversions_up{model="ill"}', values: 1x40}
      - {series: 'onnstream_progressive_warnings_total{model="ill-unseen", kind="conversion_shift"}', values: 0x36 1x4}
      - {series: 'onnstream_progressive_warning{model="cleared", kind="conversion_shift", output="cvr"}', values: 0x10 1x10 0x20}
      - {series: 'onnstream_progressive_warnings_total{model="cleared", kind="conversion_shift"}', values: 0x10 1x30}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamConversionShift", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamConversionShift", model="ill-unseen"}', value: 1}

  - name: a warning's hold raises an alert once it has lasted, and a doubt does not
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_hold{model="ill", reason="warning"}', values: 0x30 1x10}
      - {series: 'onnstream_progressive_hold{model="well", reason="warning"}', values: 0x38 1x2}
      - {series: 'onnstream_progressive_hold{model="well", reason="doubt"}', values: 1x40}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamModelHeld", model="ill"}', value: 1}]

  - name: the learner is silent only if no server hears from it
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_age_seconds{model="ill"}', values: 0+60x40}
      - {series: 'onnstream_progressive_age_seconds{model="well", instance="a"}', values: 0+60x40}
      - {series: 'onnstream_progressive_age_seconds{model="well", instance="b"}', values: 8x40}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamLearnerSilent", model="ill"}', value: 1}]

  - name: a broker that stays down raises an alert, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_broker_up{model="ill"}', values: 1x30 0x10}
      - {series: 'onnstream_learner_broker_up{model="restarting"}', values: 1x39 0}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamBrokerUnreachable", model="ill"}', value: 1}]

  - name: a registry that stays down raises an alert, and so does a transaction that stays open
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_registry_up{model="ill"}', values: 1x30 0x10}
      - {series: 'onnstream_learner_blocked_seconds{model="ill"}', values: 0x30 0+60x10}
      - {series: 'onnstream_learner_registry_up{model="brief"}', values: 1x39 0}
      - {series: 'onnstream_learner_blocked_seconds{model="brief"}', values: 55x40}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamBlockedPartition", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamRegistryUnreachable", model="ill"}', value: 1}

  - name: a dead-letter topic that keeps failing raises an alert
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_dead_letters_up{model="ill"}', values: 1x30 0x10}
      - {series: 'onnstream_learner_dead_letters_up{model="brief"}', values: 1x38 0 0}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamDeadLettersUnwritten", model="ill"}', value: 1}]

  - name: lag raises an alert when it is large and growing
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_lag_seconds{model="ill"}', values: 0+10x40}
      - {series: 'onnstream_learner_lag_seconds{model="small"}', values: 0+1x40}
      - {series: 'onnstream_learner_lag_seconds{model="catching-up"}', values: 9000-100x40}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamGrowingLag", model="ill"}', value: 1}]

  - name: rejects add up over reasons, and count even when nothing else arrives
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_events_total{model="ill"}', values: 0+1000x40}
      - {series: 'onnstream_progressive_rejected_total{model="ill", reason="not_json"}', values: 0+8x40}
      - {series: 'onnstream_progressive_rejected_total{model="ill", reason="no_label"}', values: 0+8x40}
      - {series: 'onnstream_progressive_events_total{model="ill-all"}', values: 500x40}
      - {series: 'onnstream_progressive_rejected_total{model="ill-all", reason="no_label"}', values: 0+8x40}
      - {series: 'onnstream_progressive_events_total{model="well", instance="a"}', values: 0+1000x40}
      - {series: 'onnstream_progressive_events_total{model="well", instance="b"}', values: 0+1000x40}
      - {series: 'onnstream_progressive_rejected_total{model="well", instance="a", reason="empty"}', values: 0+8x40}
      - {series: 'onnstream_progressive_rejected_total{model="well", instance="b", reason="empty"}', values: 0+8x40}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamRejectedEvents", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamRejectedEvents", model="ill-all"}', value: 1}

  - name: a silent click topic raises an alert until it speaks again, and none for the lag of the join that waits
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_join_clicks_silent{model="ill"}', values: 0x30 1x10}
      - {series: 'onnstream_learner_lag_seconds{model="ill"}', values: 0+60x40}
      - {series: 'onnstream_learner_join_clicks_silent{model="well"}', values: 1x30 0x10}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamSilentClickTopic", model="ill"}', value: 1}]

  - name: a shadow's learner raises an alert of its own, and none for the model in service
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_broker_up{model="ill", name="wide"}', values: 1x30 0x10}
      - {series: 'onnstream_learner_broker_up{model="ill"}', values: 1x41}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamBrokerUnreachable", model="ill", name="wide"}', value: 1}]

  - name: a topic of conversions that cannot be read raises one alert, and none beside the broker's
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_conversions_up{model="ill"}', values: 1x20 0x20}
      - {series: 'onnstream_progressive_warning{model="ill", kind="conversion_shift", output="cvr"}', values: 0x35 1x5}
      - {series: 'onnstream_learner_conversions_up{model="brief"}', values: 1x39 0}
      - {series: 'onnstream_learner_conversions_up{model="cut-off"}', values: 1x30 0x10}
      - {series: 'onnstream_learner_broker_up{model="cut-off"}', values: 1x30 0x10}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamConversionsUnreadable", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamBrokerUnreachable", model="cut-off"}', value: 1}

  - name: a cvr that turns unfit raises an alert, and a young one does not
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_conversion_unfit{model="ill"}', values: 0x30 1x10}
      - {series: 'onnstream_progressive_conversion_unfit{model="young"}', values: 1x40}
      - {series: 'onnstream_progressive_conversion_unfit{model="grown"}', values: 1x30 0x10}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamCvrUnfit", model="ill"}', value: 1}]

  - name: late clicks raise an alert above one in twenty
    interval: 1m
    input_series:
      - {series: 'onnstream_progressive_join_clicks_total{model="ill", outcome="matched"}', values: 0+90x40}
      - {series: 'onnstream_progressive_join_clicks_total{model="ill", outcome="late"}', values: 0+10x40}
      - {series: 'onnstream_progressive_join_clicks_total{model="ill", outcome="repeated"}', values: 0+500x40}
      - {series: 'onnstream_progressive_join_clicks_total{model="well", outcome="matched"}', values: 0+96x40}
      - {series: 'onnstream_progressive_join_clicks_total{model="well", outcome="late"}', values: 0+4x40}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamLateClicks", model="ill"}', value: 1}]

  - name: events that history leaves uncounted raise an alert, and earlier ones or a return to a checkpoint do not
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_history_uncounted_events_total{model="ill"}', values: 0+500x40}
      - {series: 'onnstream_learner_history_uncounted_events_total{model="mended"}', values: 0+500x20 10000x20}
      - {series: 'onnstream_learner_history_uncounted_events_total{model="rewound"}', values: 900x32 400x8}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamHistoryUncounted", model="ill"}', value: 1}]

  - name: repeated failures to write raise an alert, and one failure or a restart does not
    interval: 1m
    input_series:
      - {series: 'onnstream_learner_snapshot_failures_total{model="ill"}', values: 0+6x40}
      - {series: 'onnstream_learner_snapshot_failures_total{model="once"}', values: 0x35 1x5}
      - {series: 'onnstream_learner_snapshot_failures_total{model="restarted"}', values: 50x35 0x5}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamSnapshotFailures", model="ill"}', value: 1}]

  - name: failed requests raise an alert above one in a hundred
    interval: 1m
    input_series:
      - {series: 'onnstream_predict_requests_total{model="ill", code="200"}', values: 0+980x40}
      - {series: 'onnstream_predict_requests_total{model="ill", code="429"}', values: 0+20x40}
      - {series: 'onnstream_predict_requests_total{model="well", code="200"}', values: 0+995x40}
      - {series: 'onnstream_predict_requests_total{model="well", code="429"}', values: 0+5x40}
      - {series: 'onnstream_predict_requests_total{model="idle", code="500"}', values: 7x40}
      - {series: 'onnstream_predict_batched_requests_total{model="batches", code="200"}', values: 0+980x40}
      - {series: 'onnstream_predict_batched_requests_total{model="batches", code="422"}', values: 0+20x40}
    promql_expr_test:
      - <<: *firing
        exp_samples:
          - {labels: '{alertname="OnnstreamRequestErrors", model="ill"}', value: 1}
          - {labels: '{alertname="OnnstreamRequestErrors", model="batches"}', value: 1}

  - name: slow requests raise an alert above one in a hundred
    interval: 1m
    input_series:
      - {series: 'onnstream_predict_seconds_bucket{model="ill", le="0.02"}', values: 0+950x40}
      - {series: 'onnstream_predict_seconds_bucket{model="ill", le="0.1"}', values: 0+1000x40}
      - {series: 'onnstream_predict_seconds_bucket{model="ill", le="+Inf"}', values: 0+1000x40}
      - {series: 'onnstream_predict_seconds_bucket{model="well", le="0.02"}', values: 0+995x40}
      - {series: 'onnstream_predict_seconds_bucket{model="well", le="0.1"}', values: 0+1000x40}
      - {series: 'onnstream_predict_seconds_bucket{model="well", le="+Inf"}', values: 0+1000x40}
    promql_expr_test:
      - <<: *firing
        exp_samples: [{labels: '{alertname="OnnstreamSlowRequests", model="ill"}', value: 1}]
