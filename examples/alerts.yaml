# Prometheus alert rules. Scrape each machine once; it has already summed its workers:
#
#   scrape_configs:
#     - job_name: payonce
#       metrics_path: /payonce/metrics
#       authorization: {credentials_file: /etc/prometheus/payonce-read-token}
#       static_configs: [{targets: ["proxy-1:4000", "proxy-2:4000"]}]
#
# Counters are summed over machines. Gauges are the same on all machines that share a Redis, so
# they are taken with max: give each service, and each machine without Redis, a job of its own.
#
# A counter appears with its first event, which increase() cannot see. The rules for faults and
# refusals therefore also fire on a series that was not there five minutes ago, nor in the day before.
groups:
  - name: payonce
    rules:
      - record: fault:payonce_store_faults:new5m
        expr: |
          increase(payonce_store_faults_total[5m]) > 0
          or (payonce_store_faults_total > 0 unless last_over_time(payonce_store_faults_total[1d] offset 5m))

      - alert: PayOnceBudgetUnavailable
        expr: |
          sum by (job) (
            increase(payonce_refusals_total{reason="budget_unavailable"}[5m]) > 0
            or (
              payonce_refusals_total{reason="budget_unavailable"} > 0
              unless last_over_time(payonce_refusals_total{reason="budget_unavailable"}[1d] offset 5m)
            )
          )
        labels: {severity: critical}
        annotations:
          summary: Paid work is refused because the budget cannot be checked
          description: Restore the store. PayOnceFault and the log name the cause.

      - alert: PayOnceBudgetLost
        expr: sum by (job) (fault:payonce_store_faults:new5m{fault="budget_lost"})
        labels: {severity: critical}
        annotations:
          summary: The budget's totals are gone
          description: Run `payonce reconcile --rebuild` with every machine's ledger.

      - alert: PayOnceLedgerAtRisk
        expr: fault:payonce_store_faults:new5m{fault=~"ledger_unwritable|ledger_dropped|ledger_deleted"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not keeping its ledger ({{ $labels.fault }})"
          description: Check the space and permissions of PAYONCE_DIR before you restart it.

      - alert: PayOnceFault
        expr: fault:payonce_store_faults:new5m{fault!~"budget_lost|ledger_unwritable|ledger_dropped|ledger_deleted"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reports {{ $labels.fault }}"
          description: Its log has a line that starts with "payonce fault".

      - alert: PayOnceBudgetNearlySpent
        expr: |
          max by (job) (
            (payonce_budget_spent_usd + payonce_pending_exposure_usd) / payonce_budget_limit_usd
          ) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the total budget is spent or pending"

      - alert: PayOncePendingExposureHigh
        expr: max by (job) (payonce_pending_exposure_usd / payonce_budget_limit_usd) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Attempts of unknown cost hold {{ $value | humanizePercentage }} of the budget"
          description: List them with `payonce reconcile`.

      - alert: PayOnceModelHasNoPrice
        expr: sum by (job) (increase(payonce_refusals_total{reason="no_price"}[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because their model has no price
          description: The ledger names the model. Add a price or an alias to the policy file.

      - alert: PayOnceEstimatesTooLow
        expr: |
          sum by (job, model) (rate(payonce_estimate_overruns_total[1h]))
          / sum by (job, model) (rate(payonce_attempts_total{outcome="settled"}[1h])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} often costs more than was reserved for it"
