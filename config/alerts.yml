# Example Prometheus rules. Scrape /v1/metrics; with access control on, use a bearer token that may read `agent`.
groups:
  - name: unmoor
    rules:
      - alert: UnmoorStoreFailing
        expr: unmoor_store_failing == 1
        for: 1m
        labels: { severity: page }
        annotations: { summary: "Writes are refused. Check the store, and see /v1/agent/health." }
      - alert: UnmoorBrakeHolds
        expr: unmoor_braked_nodes > 0
        labels: { severity: page }
        annotations: { summary: "Most of a datacenter is silent. See `unmoor brake`." }
      - alert: UnmoorClaimWaits
        expr: unmoor_oldest_claim_wait_seconds > 600
        labels: { severity: page }
        annotations: { summary: "A volume has been on its way for 10 minutes. See `unmoor explain volume`." }
      - alert: UnmoorDrainWaits
        expr: unmoor_oldest_drain_seconds > 7200
        labels: { severity: ticket }
        annotations: { summary: "A drain has run for 2 hours. See `unmoor explain node`." }
      - alert: UnmoorDrainHasNoRoom
        expr: unmoor_drains_waiting{reason="no-room"} > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Work stays on a draining node, since no other can take it." }
      - alert: UnmoorDrainNotComplete
        expr: unmoor_drains{state="canceled"} > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "A drain ended with work or a claim left. Do not power that machine off." }
      - alert: UnmoorNodesLost
        expr: delta(unmoor_nodes{status="down"}[10m]) > 3
        labels: { severity: ticket }
        annotations: { summary: "Several nodes were lost within 10 minutes." }
      - alert: UnmoorActorFailing
        expr: increase(unmoor_actor_restarts_total[15m]) > 3 or unmoor_keys_set_aside > 0 or increase(unmoor_resync_found_total[15m]) > 0
        labels: { severity: ticket }
        annotations: { summary: "An actor keeps failing. /v1/agent/health has the error." }
      - alert: UnmoorCommitsSlow
        expr: histogram_quantile(0.99, rate(unmoor_commit_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Commits take over 100 ms, and every step of a drain waits for them." }
