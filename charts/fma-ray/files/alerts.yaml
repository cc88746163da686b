groups:
  - name: fma-ray
    rules:
      - alert: FmaModelStarving
        expr: >-
          max without (node) (fma_queue_oldest_seconds) > fma_queue_patience_seconds
          unless ignoring (state) sum without (node) (fma_engines{state="starting"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} wait far beyond max_wait.
          description: >-
            `fma status` says why. There may be too few GPUs for the load, or an engine that cannot
            pause may be finishing a long request.
      - alert: FmaPausedTooLong
        expr: fma_paused_oldest_seconds > fma_queue_patience_seconds
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} stay paused far beyond max_wait.
          description: "`fma status` says why. Their clients are connected, and get no tokens."
      - alert: FmaModelCrashLooping
        expr: sum without (what) (increase(fma_failures_total[15m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has failed 3 times or more in 15 minutes."
          description: "`fma status` has the last error, and `fma logs` the rest."
      - alert: FmaOverBudget
        expr: fma_budget_used > fma_budget_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been over its {{ $labels.budget }} for 5 minutes."
          description: Evictions have not brought it back. `fma status` shows what it holds.
      - alert: FmaLauncherMissing
        expr: fma_launchers_missing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node has had no launcher for 5 minutes.
          description: "`fma status` has the reason. Other Ray work may hold its GPUs."
      - alert: FmaRequestLogFailing
        expr: fma_request_log_failing > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The request log has not been writable for 2 minutes.
          description: >-
            `fma status` has the reason, which is often a full disk. Inference goes on, and the
            gateways hold their records until they have no more room.
      - alert: FmaRequestRecordsDropped
        expr: increase(fma_request_records_total{outcome="dropped"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The request log lacks the records of some requests.
          description: A gateway could hold no more of them. `fma usage` still includes them.
      - alert: FmaRateLimited
        expr: >-
          sum without (outcome) (rate(fma_requests_total{outcome="rate_limited"}[5m]))
          > 0.1 * sum without (outcome) (rate(fma_requests_total[5m]))
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Over a tenth of the requests for {{ $labels.model }} exceed a rate limit.
          description: "`fma requests --model` shows whose they are, and `fma keys list` the limits."
