# Prometheus rules for unmoor. See docs/telemetry.md, and alerts.test.yml for their tests.
#
# Scrape /v1/metrics of every server, with one scrape job for each cluster, whose name starts with "unmoor".
# Rules about the cluster go by the servers whose view is current, and fire once for each job. So a follower with an old
# replica pages nobody, and a failover does not begin an alert anew.
groups:
  - name: unmoor-services
    rules:
      - alert: UnmoorServiceDown
        expr: |
          max by (job, namespace, job_id, task_group) (
            unmoor_group_healthy == 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.job_id }}.{{ $labels.task_group }} in namespace {{ $labels.namespace }} has no healthy allocation. See `unmoor status`."
      - alert: UnmoorGroupBelowFloor
        expr: |
          max by (job, namespace, job_id, task_group) (
            (unmoor_group_healthy > 0) < unmoor_group_floor
            and on (job, instance) unmoor_view_current == 1
          )
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.job_id }}.{{ $labels.task_group }} in namespace {{ $labels.namespace }} is below its floor, with {{ $value }} healthy. See `unmoor status`."
      # Those in namespaces that the token may not read, and those past the limit of 200 names.
      - alert: UnmoorUnnamedGroupsUnhealthy
        expr: |
          max by (job) (
            (
              sum by (job, instance) (unmoor_service_groups{state=~"down|below-floor"})
              - (
                count by (job, instance) (unmoor_group_healthy == 0 or unmoor_group_healthy < unmoor_group_floor)
                or 0 * sum by (job, instance) (unmoor_service_groups)
              )
            ) > 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Groups that the scrape does not name are down or below their floor: {{ $value }}. See `unmoor status`."

  - name: unmoor-maintenance
    rules:
      - alert: UnmoorRollPaused
        expr: |
          max by (job, fleet_drain) (
            unmoor_fleet_drain_paused == 1
            and on (job, instance) unmoor_view_current == 1
          )
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "A roll is paused. See `unmoor fleet status {{ $labels.fleet_drain }}`."
      - alert: UnmoorRuleHeld
        expr: max by (job, rule) (unmoor_rule_held == 1 and on (job, instance) unmoor_view_current == 1)
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: "Rule {{ $labels.rule }} starts nothing until its cancelled roll is resumed. See `unmoor status`."
      # The roll that it pauses is what pages.
      - alert: UnmoorStepFailing
        expr: |
          max by (job, hook) (
            unmoor_hook_failing{purpose="step"} > 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: "Hook {{ $labels.hook }} has failed, and its node stays out of service. See `unmoor history`."
      - alert: UnmoorGateFailing
        expr: |
          max by (job, hook) (
            unmoor_hook_failing{purpose="gate"} > 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Gate {{ $labels.hook }} has kept a roll waiting for 30 minutes. See `unmoor status`."
      - alert: UnmoorFenceFailing
        expr: |
          max by (job, hook) (
            unmoor_hook_failing{purpose="fence"} > 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Hook {{ $labels.hook }} cannot power a lost node off, so its volumes stay held. See `unmoor status`."
      # UnmoorBrakeHolds pages for a fence that the brake holds back.
      - alert: UnmoorFenceHeldBack
        expr: |
          max by (job, reason) (
            unmoor_fences_waiting{reason=~"fence-limit|fence-majority"} > 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "A lost node is not being fenced ({{ $labels.reason }}), so its volumes stay held. See `unmoor status`."
      - alert: UnmoorWebhookFailing
        expr: max by (job) (unmoor_webhook_failing == 1 and on (job, instance) unmoor_view_current == 1)
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "The webhook fails, so nobody is told of pauses and fences. See `unmoor status`."

  - name: unmoor-drains
    rules:
      - alert: UnmoorBrakeHolds
        expr: max by (job) (unmoor_braked_nodes > 0 and on (job, instance) unmoor_view_current == 1)
        labels: { severity: page }
        annotations:
          summary: "Most of a datacenter is silent. See `unmoor brake`."
      - alert: UnmoorClaimWaits
        expr: max by (job) (unmoor_oldest_claim_wait_seconds > 600 and on (job, instance) unmoor_view_current == 1)
        labels: { severity: page }
        annotations:
          summary: "A volume has been on its way for 10 minutes. See `unmoor explain volume`."
      - alert: UnmoorDrainWaits
        expr: max by (job) (unmoor_oldest_drain_seconds > 7200 and on (job, instance) unmoor_view_current == 1)
        labels: { severity: ticket }
        annotations:
          summary: "A drain has run for 2 hours. See `unmoor explain node`."
      - alert: UnmoorDrainHasNoRoom
        expr: |
          max by (job) (
            unmoor_drains_waiting{reason="no-room"} > 0
            and on (job, instance) unmoor_view_current == 1
          )
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "Work stays on a draining node, since no other can take it."
      - alert: UnmoorDrainNotComplete
        expr: max by (job) (unmoor_drains{state="canceled"} > 0 and on (job, instance) unmoor_view_current == 1)
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "A drain ended with work or a claim left. Do not power that machine off."
      - alert: UnmoorNodesLost
        expr: |
          max by (job) (
            delta(unmoor_nodes{status="down"}[10m]) > 3
            and on (job, instance) unmoor_view_current == 1
          )
        labels: { severity: ticket }
        annotations:
          summary: "Several nodes were lost within 10 minutes."

  - name: unmoor-engine
    rules:
      - alert: UnmoorDown
        expr: |
          max by (job) (up{job=~"unmoor.*"}) == 0
          or absent(up{job=~"unmoor.*"})
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "No unmoor server can be scraped, so no other alert can fire."
      - alert: UnmoorServerDown
        expr: |
          up{job=~"unmoor.*"} == 0
          and on (job) max by (job) (up) == 1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "Server {{ $labels.instance }} cannot be scraped. Another can."
      - alert: UnmoorNoLeader
        expr: |
          max by (job) (unmoor_has_leader) == 0
          unless min by (job) (unmoor_feed_lost) == 1
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "No server leads, so nothing moves. See /v1/agent/health."
      # The leader's feed, or that of every server.
      - alert: UnmoorFeedLost
        expr: |
          max by (job) (unmoor_feed_lost == 1 and on (job, instance) unmoor_leader == 1)
          or min by (job) (unmoor_feed_lost) == 1
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "unmoor cannot follow its scheduler, so nothing moves and no service is watched."
      - alert: UnmoorCommitHung
        expr: max by (job) (unmoor_store_stalled == 1 and on (job, instance) unmoor_leader == 1)
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "A commit hangs, or the engine has given up. Check the disk, and see /v1/agent/health."
      - alert: UnmoorStoreFailing
        expr: |
          max by (job) (
            (unmoor_store_failing == 1 unless unmoor_store_stalled == 1)
            and on (job, instance) unmoor_leader == 1
          )
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "Writes are refused. Check the store, and see /v1/agent/health."
      - alert: UnmoorActorsNotRunning
        expr: |
          count by (job) (
            unmoor_actor_running == 0
            and on (job, instance) unmoor_leader == 1
            unless on (job, instance) unmoor_store_failing == 1
          )
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Actors of the leader are not running: {{ $value }}. /v1/agent/health has the error."
      - alert: UnmoorThreadsAbandoned
        expr: unmoor_abandoned_threads > 0
        labels: { severity: page }
        annotations:
          summary: "A thread of {{ $labels.instance }} is stuck in a loop. Restart that server, and report this with its log."
      - alert: UnmoorActorFailing
        expr: |
          max by (job, actor) (
            (
              increase(unmoor_actor_restarts_total[15m]) > 3
              or unmoor_keys_set_aside > 0
              or increase(unmoor_resync_found_total[15m]) > 0
            )
            and on (job, instance) unmoor_leader == 1
          )
        labels: { severity: ticket }
        annotations:
          summary: "Actor {{ $labels.actor }} keeps failing. /v1/agent/health has the error."
      - alert: UnmoorCommitsSlow
        expr: |
          max by (job) (
            histogram_quantile(0.99, rate(unmoor_commit_seconds_bucket[5m])) > 0.1
            and on (job, instance) unmoor_leader == 1
          )
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "Commits take over 100 ms, and every step of a drain waits for them."
