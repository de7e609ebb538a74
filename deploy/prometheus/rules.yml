# Limits come from the controller's `secateur_limit`, so they are stated once, in Secateur's settings.
# Series are matched on `namespace` too, which keeps two Kubernetes releases apart and is empty elsewhere.
groups:
  - name: secateur-records
    rules:
      - record: version:secateur_requests:rate5m
        expr: sum by (namespace, model, version) (rate(secateur_requests_total[5m]))
      - record: version:secateur_model_errors:rate5m
        expr: sum by (namespace, model, version) (rate(secateur_model_errors_total[5m]))
      - record: version:secateur_model_errors:ratio5m
        expr: >-
          version:secateur_model_errors:rate5m
          / (version:secateur_model_errors:rate5m + version:secateur_requests:rate5m)
      - record: namespace:secateur_server_errors:ratio5m
        expr: >-
          sum by (namespace) (rate(secateur_refusals_total{status=~"5.."}[5m]))
          / sum by (namespace) (rate(secateur_refusals_total[5m]) or rate(secateur_requests_total[5m]))
      - record: version:secateur_request_seconds:p99_5m
        expr: >-
          histogram_quantile(0.99,
          sum by (namespace, model, version, le) (rate(secateur_request_seconds_bucket[5m])))
      - record: model:secateur_limit:max
        expr: max by (namespace, model, name) (secateur_limit)

  - name: secateur-serving
    rules:
      - alert: SecateurModelErrors
        expr: >-
          version:secateur_model_errors:ratio5m
          > on (namespace, model) group_left model:secateur_limit:max{name="error_rate"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} {{ $labels.version }} fails on too many requests."
          runbook_url: docs/runbook.md#secateurmodelerrors
      - alert: SecateurServerErrors
        expr: >-
          namespace:secateur_server_errors:ratio5m
          > min by (namespace) (model:secateur_limit:max{name="error_rate"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The service answers too many requests with a 5xx status.
          runbook_url: docs/runbook.md#secateurservererrors
      - alert: SecateurLatency
        expr: >-
          version:secateur_request_seconds:p99_5m
          > on (namespace, model) group_left model:secateur_limit:max{name="latency_seconds"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 latency of {{ $labels.model }} {{ $labels.version }} is over its ceiling."
          runbook_url: docs/runbook.md#secateurlatency
      - alert: SecateurServiceDown
        expr: >-
          max by (namespace, model) (secateur_rollout_revision) > 0
          unless on (namespace, model) secateur_served_revision > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica serves {{ $labels.model }}."
          runbook_url: docs/runbook.md#secateurservicedown
      - alert: SecateurReloadFailed
        expr: max by (namespace, model) (secateur_reload_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A replica cannot load the latest rollout of {{ $labels.model }}."
          runbook_url: docs/runbook.md#secateurreloadfailed
      - alert: SecateurStoreUnreachable
        expr: max by (namespace) (secateur_store_failing or secateur_journal_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot reach the home, or cannot write its journal.
          runbook_url: docs/runbook.md#secateurstoreunreachable
      - alert: SecateurJournalDrops
        expr: sum by (namespace, model) (increase(secateur_journal_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Journal records of {{ $labels.model }} were dropped."
          runbook_url: docs/runbook.md#secateurjournaldrops
      - alert: SecateurJournalSampling
        expr: max by (namespace, model) (secateur_journal_limited) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The journal of {{ $labels.model }} is too small for all traffic, and keeps a sample."
          runbook_url: docs/runbook.md#secateurjournalsampling

  - name: secateur-quality
    rules:
      - alert: SecateurCompressionGap
        expr: >-
          max by (namespace, model, version) (secateur_compression_gap{bound="lower"})
          > on (namespace, model) group_left model:secateur_limit:max{name="compression_gap"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} {{ $labels.version }} has fallen behind its dense parent."
          runbook_url: docs/runbook.md#secateurcompressiongap
      - alert: SecateurStale
        expr: >-
          max by (namespace, model, version) (secateur_staleness{bound="lower"})
          > on (namespace, model) group_left model:secateur_limit:max{name="staleness"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} {{ $labels.version }} ranks worse than an up-to-date model."
          runbook_url: docs/runbook.md#secateurstale
      - alert: SecateurMiscalibrated
        expr: >-
          max by (namespace, model, version)
          (secateur_calibration{bound="lower"} or -secateur_calibration{bound="upper"})
          > on (namespace, model) group_left model:secateur_limit:max{name="calibration"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} {{ $labels.version }} predicts too many clicks, or too few."
          runbook_url: docs/runbook.md#secateurmiscalibrated
      - alert: SecateurFeatureDrift
        expr: >-
          max by (namespace, model, version, feature) (secateur_feature_drift)
          > on (namespace, model) group_left model:secateur_limit:max{name="feature_drift"}
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The values of a feature of {{ $labels.model }} have shifted."
          runbook_url: docs/runbook.md#secateurfeaturedrift
      - alert: SecateurSampleRatio
        expr: max by (namespace, model) (secateur_sample_ratio_mismatch) > 0
        labels: {severity: warning}
        annotations:
          summary: "The arms of {{ $labels.model }} do not get their shares of units."
          runbook_url: docs/runbook.md#secateursampleratio
      - alert: SecateurFeedBroken
        expr: max by (namespace, model, feed) (secateur_feed_broken) > 0
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.feed }} feed of {{ $labels.model }} looks broken, and learning is held."
          runbook_url: docs/runbook.md#secateurfeedbroken
      - alert: SecateurFeedSilent
        expr: >-
          sum by (namespace, model) (rate(secateur_requests_total{route!="infer"}[5m])) > 0
          unless sum by (namespace, model) (rate(secateur_feedback_total[5m])) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} answers requests and gets no feedback."
          runbook_url: docs/runbook.md#secateurfeedsilent

  - name: secateur-loop
    rules:
      - alert: SecateurControllerDown
        expr: >-
          max by (namespace, model) (secateur_served_revision) > 0
          unless on (namespace, model) changes(secateur_controller_last_tick_timestamp_seconds[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No controller is watching {{ $labels.model }}."
          runbook_url: docs/runbook.md#secateurcontrollerdown
      - alert: SecateurControllerBehind
        expr: >-
          max by (namespace, model) (secateur_controller_lag_seconds)
          > on (namespace, model) model:secateur_limit:max{name="controller_lag_seconds"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The controller is behind with the journal of {{ $labels.model }}."
          runbook_url: docs/runbook.md#secateurcontrollerbehind
      - alert: SecateurJournalGap
        expr: max by (namespace, model, reason) (secateur_journal_gaps) > 0
        labels: {severity: warning}
        annotations:
          summary: "Journal records of {{ $labels.model }} are missing, and labels are lost with them."
          runbook_url: docs/runbook.md#secateurjournalgap
      - alert: SecateurReusedIds
        expr: >-
          max by (namespace, model) (secateur_reused_id_share)
          > on (namespace, model) model:secateur_limit:max{name="reused_id_share"}
        labels: {severity: warning}
        annotations:
          summary: "Different requests to {{ $labels.model }} have the same id, and are not labelled."
          runbook_url: docs/runbook.md#secateurreusedids
      - alert: SecateurClockSkew
        expr: >-
          max by (namespace, model) (secateur_clock_skew_seconds)
          > on (namespace, model) model:secateur_limit:max{name="clock_skew_seconds"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of the machines that serve {{ $labels.model }} disagree."
          runbook_url: docs/runbook.md#secateurclockskew
      - alert: SecateurRefreshFailed
        expr: max by (namespace, model) (secateur_refresh_failed) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The last refresh of {{ $labels.model }} failed."
          runbook_url: docs/runbook.md#secateurrefreshfailed
      - alert: SecateurRefreshTakenBack
        expr: max by (namespace, model) (secateur_refresh_taken_back) > 0
        labels: {severity: warning}
        annotations:
          summary: "The newest refresh of {{ $labels.model }} was taken back."
          runbook_url: docs/runbook.md#secateurrefreshtakenback
      - alert: SecateurRepruneFailed
        expr: max by (namespace, model) (secateur_reprune_failed) > 0
        labels: {severity: warning}
        annotations:
          summary: "The last re-prune of {{ $labels.model }} failed."
          runbook_url: docs/runbook.md#secateurreprunefailed
      - alert: SecateurRepruneLate
        expr: max by (namespace, model) (secateur_reprune_overdue_seconds) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "A scheduled re-prune of {{ $labels.model }} has not finished."
          runbook_url: docs/runbook.md#secateurreprunelate
      - alert: SecateurRepruneBlind
        expr: max by (namespace, model) (secateur_reprune_reading_unknown) > 0
        labels: {severity: warning}
        annotations:
          summary: "The last re-prune of {{ $labels.model }} could not read its drift."
          runbook_url: docs/runbook.md#secateurrepruneblind
