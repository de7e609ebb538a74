# In each test the alert fires for `bad` and stays quiet for `good`.
rule_files: [rules.yml]
evaluation_interval: 1m
group_eval_order: [secateur-records, secateur-serving, secateur-quality, secateur-loop]

tests:
  # A version that fails on every request has no answered ones.
  - name: SecateurModelErrors
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="error_rate"}', values: 0.01x90}
      - {series: 'secateur_limit{model="good", name="error_rate"}', values: 0.01x90}
      - {series: 'secateur_model_errors_total{model="bad", version="v2"}', values: 0+5x90}
      - {series: 'secateur_model_errors_total{model="good", version="v2"}', values: 0+5x90}
      - {series: 'secateur_requests_total{model="bad", version="v2"}', values: 0x90}
      - {series: 'secateur_requests_total{model="good", version="v2"}', values: 0+1000x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurModelErrors", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", version="v2"}', value: 1}

  # Clients' own mistakes do not count.
  - name: SecateurServerErrors
    interval: 1m
    input_series:
      - {series: 'secateur_limit{namespace="bad", name="error_rate"}', values: 0.01x90}
      - {series: 'secateur_limit{namespace="good", name="error_rate"}', values: 0.01x90}
      - {series: 'secateur_requests_total{namespace="bad", model="m"}', values: 0+100x90}
      - {series: 'secateur_requests_total{namespace="good", model="m"}', values: 0+100x90}
      - {series: 'secateur_refusals_total{namespace="bad", status="503"}', values: 0+5x90}
      - {series: 'secateur_refusals_total{namespace="good", status="422"}', values: 0+50x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurServerErrors", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{namespace="bad"}', value: 1}

  - name: SecateurLatency
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="latency_seconds"}', values: 0.05x90}
      - {series: 'secateur_limit{model="good", name="latency_seconds"}', values: 0.05x90}
      - {series: 'secateur_request_seconds_bucket{model="bad", version="v2", le="0.01"}', values: 0+90x90}
      - {series: 'secateur_request_seconds_bucket{model="bad", version="v2", le="0.5"}', values: 0+100x90}
      - {series: 'secateur_request_seconds_bucket{model="bad", version="v2", le="+Inf"}', values: 0+100x90}
      - {series: 'secateur_request_seconds_bucket{model="good", version="v2", le="0.01"}', values: 0+100x90}
      - {series: 'secateur_request_seconds_bucket{model="good", version="v2", le="0.5"}', values: 0+100x90}
      - {series: 'secateur_request_seconds_bucket{model="good", version="v2", le="+Inf"}', values: 0+100x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurLatency", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", version="v2"}', value: 1}

  - name: SecateurServiceDown
    interval: 1m
    input_series:
      - {series: 'secateur_rollout_revision{model="bad"}', values: 3x90}
      - {series: 'secateur_rollout_revision{model="good"}', values: 3x90}
      - {series: 'secateur_served_revision{model="good"}', values: 3x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurServiceDown", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurReloadFailed
    interval: 1m
    input_series:
      - {series: 'secateur_reload_failing{model="bad"}', values: 1x90}
      - {series: 'secateur_reload_failing{model="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurReloadFailed", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurStoreUnreachable
    interval: 1m
    input_series:
      - {series: 'secateur_store_failing{namespace="bad"}', values: 0x90}
      - {series: 'secateur_journal_failing{namespace="bad", model="m"}', values: 1x90}
      - {series: 'secateur_store_failing{namespace="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurStoreUnreachable", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{namespace="bad"}', value: 1}

  # Drops long past do not count.
  - name: SecateurJournalDrops
    interval: 1m
    input_series:
      - {series: 'secateur_journal_dropped_total{model="bad"}', values: 0+1x90}
      - {series: 'secateur_journal_dropped_total{model="good"}', values: 7x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurJournalDrops", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurJournalSampling
    interval: 1m
    input_series:
      - {series: 'secateur_journal_limited{model="bad"}', values: 1x90}
      - {series: 'secateur_journal_limited{model="good"}', values: 0x85 1x5}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurJournalSampling", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  # Only an interval wholly past the limit counts.
  - name: SecateurCompressionGap
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="compression_gap"}', values: 0.001x90}
      - {series: 'secateur_limit{model="good", name="compression_gap"}', values: 0.001x90}
      - {series: 'secateur_compression_gap{model="bad", version="v2", bound="lower"}', values: 0.002x90}
      - {series: 'secateur_compression_gap{model="good", version="v2", bound="lower"}', values: 0.0005x90}
      - {series: 'secateur_compression_gap{model="good", version="v2", bound="estimate"}', values: 0.002x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurCompressionGap", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", version="v2"}', value: 1}

  - name: SecateurStale
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="staleness"}', values: 0.02x90}
      - {series: 'secateur_limit{model="good", name="staleness"}', values: 0.02x90}
      - {series: 'secateur_staleness{model="bad", version="v2", bound="lower"}', values: 0.03x90}
      - {series: 'secateur_staleness{model="good", version="v2", bound="lower"}', values: 0.01x90}
      - {series: 'secateur_staleness{model="good", version="v2", bound="estimate"}', values: 0.03x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurStale", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", version="v2"}', value: 1}

  - name: SecateurMiscalibrated
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="calibration"}', values: 0.1x90}
      - {series: 'secateur_limit{model="good", name="calibration"}', values: 0.1x90}
      - {series: 'secateur_calibration{model="bad", version="v2", bound="lower"}', values: 0.15x90}
      - {series: 'secateur_calibration{model="bad", version="v2", bound="upper"}', values: 0.3x90}
      - {series: 'secateur_calibration{model="bad", version="v3", bound="lower"}', values: -0.3x90}
      - {series: 'secateur_calibration{model="bad", version="v3", bound="upper"}', values: -0.15x90}
      - {series: 'secateur_calibration{model="good", version="v2", bound="lower"}', values: -0.3x90}
      - {series: 'secateur_calibration{model="good", version="v2", bound="upper"}', values: 0.3x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurMiscalibrated", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", version="v2"}', value: 1}
          - {labels: '{model="bad", version="v3"}', value: 1}

  - name: SecateurFeatureDrift
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="feature_drift"}', values: 0.25x90}
      - {series: 'secateur_limit{model="good", name="feature_drift"}', values: 0.25x90}
      - {series: 'secateur_feature_drift{model="bad", version="v2", feature="price"}', values: 0.4x90}
      - {series: 'secateur_feature_drift{model="good", version="v2", feature="price"}', values: 0.1x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurFeatureDrift", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", version="v2", feature="price"}', value: 1}

  - name: SecateurSampleRatio
    interval: 1m
    input_series:
      - {series: 'secateur_sample_ratio_mismatch{model="bad"}', values: 1x90}
      - {series: 'secateur_sample_ratio_mismatch{model="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurSampleRatio", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurFeedBroken
    interval: 1m
    input_series:
      - {series: 'secateur_feed_broken{model="bad", feed="click"}', values: 1x90}
      - {series: 'secateur_feed_broken{model="good", feed="click"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurFeedBroken", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", feed="click"}', value: 1}

  - name: SecateurFeedSilent
    interval: 1m
    input_series:
      - {series: 'secateur_requests_total{model="bad", route="rank"}', values: 0+100x90}
      - {series: 'secateur_requests_total{model="good", route="rank"}', values: 0+100x90}
      - {series: 'secateur_feedback_total{model="bad"}', values: 0+50x20 1000x70}
      - {series: 'secateur_feedback_total{model="good"}', values: 0+50x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurFeedSilent", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurControllerDown
    interval: 1m
    input_series:
      - {series: 'secateur_served_revision{model="bad"}', values: 3x90}
      - {series: 'secateur_served_revision{model="good"}', values: 3x90}
      - {series: 'secateur_controller_last_tick_timestamp_seconds{model="bad"}', values: 60x90}
      - {series: 'secateur_controller_last_tick_timestamp_seconds{model="good"}', values: 0+60x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurControllerDown", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurControllerBehind
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="controller_lag_seconds"}', values: 900x90}
      - {series: 'secateur_limit{model="good", name="controller_lag_seconds"}', values: 900x90}
      - {series: 'secateur_controller_lag_seconds{model="bad"}', values: 2000x90}
      - {series: 'secateur_controller_lag_seconds{model="good"}', values: 20x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurControllerBehind", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurJournalGap
    interval: 1m
    input_series:
      - {series: 'secateur_journal_gaps{model="bad", reason="deleted"}', values: 1x90}
      - {series: 'secateur_journal_gaps{model="good", reason="deleted"}', values: 1x30 0x60}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurJournalGap", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad", reason="deleted"}', value: 1}

  - name: SecateurReusedIds
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="reused_id_share"}', values: 0.01x90}
      - {series: 'secateur_limit{model="good", name="reused_id_share"}', values: 0.01x90}
      - {series: 'secateur_reused_id_share{model="bad"}', values: 0.2x90}
      - {series: 'secateur_reused_id_share{model="good"}', values: 0.001x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurReusedIds", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurClockSkew
    interval: 1m
    input_series:
      - {series: 'secateur_limit{model="bad", name="clock_skew_seconds"}', values: 300x90}
      - {series: 'secateur_limit{model="good", name="clock_skew_seconds"}', values: 300x90}
      - {series: 'secateur_clock_skew_seconds{model="bad"}', values: 400x90}
      - {series: 'secateur_clock_skew_seconds{model="good"}', values: 90x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurClockSkew", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurRefreshFailed
    interval: 1m
    input_series:
      - {series: 'secateur_refresh_failed{model="bad"}', values: 1x90}
      - {series: 'secateur_refresh_failed{model="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurRefreshFailed", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurRefreshTakenBack
    interval: 1m
    input_series:
      - {series: 'secateur_refresh_taken_back{model="bad"}', values: 1x90}
      - {series: 'secateur_refresh_taken_back{model="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurRefreshTakenBack", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurRepruneFailed
    interval: 1m
    input_series:
      - {series: 'secateur_reprune_failed{model="bad"}', values: 1x90}
      - {series: 'secateur_reprune_failed{model="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurRepruneFailed", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  # A run that takes two hours is not late.
  - name: SecateurRepruneLate
    interval: 1m
    input_series:
      - {series: 'secateur_reprune_overdue_seconds{model="bad"}', values: 0+60x420}
      - {series: 'secateur_reprune_overdue_seconds{model="good"}', values: 0x300 0+60x120}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurRepruneLate", alertstate="firing"})
        eval_time: 7h
        exp_samples:
          - {labels: '{model="bad"}', value: 1}

  - name: SecateurRepruneBlind
    interval: 1m
    input_series:
      - {series: 'secateur_reprune_reading_unknown{model="bad"}', values: 1x90}
      - {series: 'secateur_reprune_reading_unknown{model="good"}', values: 0x90}
    promql_expr_test:
      - expr: count without (alertname, alertstate, severity) (ALERTS{alertname="SecateurRepruneBlind", alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{model="bad"}', value: 1}
