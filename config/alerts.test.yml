# Run with: promtool test rules config/alerts.test.yml
#
# Each test has up to three clusters, each with the servers a and b. Only the first must fire, and only once.
#   unmoor        has the trouble.
#   unmoor-well   does not, or has something that only looks like it.
#   unmoor-stale  has it only on b, a follower with an old replica.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: UnmoorServiceDown
    interval: 1m
    input_series:
      - { series: 'unmoor_group_healthy{job="unmoor",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_group_healthy{job="unmoor",instance="b",namespace="shop",job_id="web",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_group_healthy{job="unmoor-well",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_group_healthy{job="unmoor-stale",instance="b",namespace="shop",job_id="web",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorServiceDown, eval_time: 1m, exp_alerts: [] }
      - alertname: UnmoorServiceDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, namespace: shop, job_id: web, task_group: main }
            exp_annotations:
              summary: "web.main in namespace shop has no healthy allocation. See `unmoor status`."

  - name: UnmoorGroupBelowFloor
    interval: 1m
    input_series:
      - { series: 'unmoor_group_healthy{job="unmoor",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 2x90 }
      - { series: 'unmoor_group_healthy{job="unmoor",instance="b",namespace="shop",job_id="web",task_group="main"}', values: 2x90 }
      - { series: 'unmoor_group_floor{job="unmoor",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_group_floor{job="unmoor",instance="b",namespace="shop",job_id="web",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_group_healthy{job="unmoor",instance="a",namespace="shop",job_id="down",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_group_healthy{job="unmoor",instance="b",namespace="shop",job_id="down",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_group_floor{job="unmoor",instance="a",namespace="shop",job_id="down",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_group_floor{job="unmoor",instance="b",namespace="shop",job_id="down",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_group_healthy{job="unmoor-well",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_group_floor{job="unmoor-well",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_group_healthy{job="unmoor-stale",instance="b",namespace="shop",job_id="web",task_group="main"}', values: 2x90 }
      - { series: 'unmoor_group_floor{job="unmoor-stale",instance="b",namespace="shop",job_id="web",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_group_healthy{job="unmoor-stale",instance="b",namespace="shop",job_id="down",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_group_floor{job="unmoor-stale",instance="b",namespace="shop",job_id="down",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorGroupBelowFloor, eval_time: 4m, exp_alerts: [] }
      - alertname: UnmoorGroupBelowFloor
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, namespace: shop, job_id: web, task_group: main }
            exp_annotations:
              summary: "web.main in namespace shop is below its floor, with 2 healthy. See `unmoor status`."

  - name: UnmoorUnnamedGroupsUnhealthy
    interval: 1m
    input_series:
      - { series: 'unmoor_service_groups{job="unmoor",instance="a",state="down"}', values: 2x90 }
      - { series: 'unmoor_service_groups{job="unmoor",instance="b",state="down"}', values: 2x90 }
      - { series: 'unmoor_service_groups{job="unmoor",instance="a",state="below-floor"}', values: 1x90 }
      - { series: 'unmoor_service_groups{job="unmoor",instance="b",state="below-floor"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_service_groups{job="unmoor-well",instance="a",state="down"}', values: 1x90 }
      - { series: 'unmoor_service_groups{job="unmoor-well",instance="a",state="degraded"}', values: 5x90 }
      - { series: 'unmoor_group_healthy{job="unmoor-well",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 0x90 }
      - { series: 'unmoor_group_floor{job="unmoor-well",instance="a",namespace="shop",job_id="web",task_group="main"}', values: 3x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_service_groups{job="unmoor-stale",instance="b",state="down"}', values: 2x90 }
      - { series: 'unmoor_service_groups{job="unmoor-stale",instance="b",state="below-floor"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorUnnamedGroupsUnhealthy, eval_time: 4m, exp_alerts: [] }
      - alertname: UnmoorUnnamedGroupsUnhealthy
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "Groups that the scrape does not name are down or below their floor: 3. See `unmoor status`."

  - name: UnmoorRollPaused
    interval: 1m
    input_series:
      - { series: 'unmoor_fleet_drain_paused{job="unmoor",instance="a",fleet_drain="5eed"}', values: 1x90 }
      - { series: 'unmoor_fleet_drain_paused{job="unmoor",instance="b",fleet_drain="5eed"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_fleet_drain_paused{job="unmoor-well",instance="a",fleet_drain="5eed"}', values: 1 1 1 stale }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_fleet_drain_paused{job="unmoor-stale",instance="b",fleet_drain="5eed"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorRollPaused, eval_time: 9m, exp_alerts: [] }
      - alertname: UnmoorRollPaused
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, fleet_drain: 5eed }
            exp_annotations:
              summary: "A roll is paused. See `unmoor fleet status 5eed`."

  - name: UnmoorRuleHeld
    interval: 1m
    input_series:
      - { series: 'unmoor_rule_held{job="unmoor",instance="a",rule="patch"}', values: 1x90 }
      - { series: 'unmoor_rule_held{job="unmoor",instance="b",rule="patch"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_rule_held{job="unmoor-well",instance="a",rule="patch"}', values: 1 1 1 stale }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_rule_held{job="unmoor-stale",instance="b",rule="patch"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorRuleHeld, eval_time: 59m, exp_alerts: [] }
      - alertname: UnmoorRuleHeld
        eval_time: 70m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor, rule: patch }
            exp_annotations:
              summary: "Rule patch starts nothing until its cancelled roll is resumed. See `unmoor status`."

  - name: UnmoorStepFailing
    interval: 1m
    input_series:
      - { series: 'unmoor_hook_failing{job="unmoor",instance="a",hook="reboot",purpose="step"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor",instance="b",hook="reboot",purpose="step"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor-well",instance="a",hook="reboot",purpose="gate"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor-stale",instance="b",hook="reboot",purpose="step"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorStepFailing, eval_time: 0m, exp_alerts: [] }
      - alertname: UnmoorStepFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor, hook: reboot }
            exp_annotations:
              summary: "Hook reboot has failed, and its node stays out of service. See `unmoor history`."

  - name: UnmoorGateFailing
    interval: 1m
    input_series:
      - { series: 'unmoor_hook_failing{job="unmoor",instance="a",hook="quiet",purpose="gate"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor",instance="b",hook="quiet",purpose="gate"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor-well",instance="a",hook="reboot",purpose="step"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor-stale",instance="b",hook="quiet",purpose="gate"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorGateFailing, eval_time: 29m, exp_alerts: [] }
      - alertname: UnmoorGateFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor, hook: quiet }
            exp_annotations:
              summary: "Gate quiet has kept a roll waiting for 30 minutes. See `unmoor status`."

  - name: UnmoorFenceFailing
    interval: 1m
    input_series:
      - { series: 'unmoor_hook_failing{job="unmoor",instance="a",hook="power",purpose="fence"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor",instance="b",hook="power",purpose="fence"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor-well",instance="a",hook="reboot",purpose="step"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_hook_failing{job="unmoor-stale",instance="b",hook="power",purpose="fence"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorFenceFailing, eval_time: 1m, exp_alerts: [] }
      - alertname: UnmoorFenceFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, hook: power }
            exp_annotations:
              summary: "Hook power cannot power a lost node off, so its volumes stay held. See `unmoor status`."

  - name: UnmoorFenceHeldBack
    interval: 1m
    input_series:
      - { series: 'unmoor_fences_waiting{job="unmoor",instance="a",reason="fence-limit"}', values: 1x90 }
      - { series: 'unmoor_fences_waiting{job="unmoor",instance="b",reason="fence-limit"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_fences_waiting{job="unmoor-well",instance="a",reason="fence-in-step"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_fences_waiting{job="unmoor-stale",instance="b",reason="fence-limit"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorFenceHeldBack, eval_time: 4m, exp_alerts: [] }
      - alertname: UnmoorFenceHeldBack
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, reason: fence-limit }
            exp_annotations:
              summary: "A lost node is not being fenced (fence-limit), so its volumes stay held. See `unmoor status`."

  - name: UnmoorWebhookFailing
    interval: 1m
    input_series:
      - { series: 'unmoor_webhook_failing{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_webhook_failing{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_webhook_failing{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_webhook_failing{job="unmoor-stale",instance="b"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorWebhookFailing, eval_time: 14m, exp_alerts: [] }
      - alertname: UnmoorWebhookFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "The webhook fails, so nobody is told of pauses and fences. See `unmoor status`."

  - name: UnmoorBrakeHolds
    interval: 1m
    input_series:
      - { series: 'unmoor_braked_nodes{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_braked_nodes{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_braked_nodes{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_braked_nodes{job="unmoor-stale",instance="b"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - alertname: UnmoorBrakeHolds
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "Most of a datacenter is silent. See `unmoor brake`."

  - name: UnmoorClaimWaits
    interval: 1m
    input_series:
      - { series: 'unmoor_oldest_claim_wait_seconds{job="unmoor",instance="a"}', values: 601x90 }
      - { series: 'unmoor_oldest_claim_wait_seconds{job="unmoor",instance="b"}', values: 601x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_oldest_claim_wait_seconds{job="unmoor-well",instance="a"}', values: 600x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_oldest_claim_wait_seconds{job="unmoor-stale",instance="b"}', values: 601x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - alertname: UnmoorClaimWaits
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "A volume has been on its way for 10 minutes. See `unmoor explain volume`."

  - name: UnmoorDrainWaits
    interval: 1m
    input_series:
      - { series: 'unmoor_oldest_drain_seconds{job="unmoor",instance="a"}', values: 7201x90 }
      - { series: 'unmoor_oldest_drain_seconds{job="unmoor",instance="b"}', values: 7201x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_oldest_drain_seconds{job="unmoor-well",instance="a"}', values: 7200x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_oldest_drain_seconds{job="unmoor-stale",instance="b"}', values: 7201x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - alertname: UnmoorDrainWaits
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor }
            exp_annotations:
              summary: "A drain has run for 2 hours. See `unmoor explain node`."

  - name: UnmoorDrainHasNoRoom
    interval: 1m
    input_series:
      - { series: 'unmoor_drains_waiting{job="unmoor",instance="a",reason="no-room"}', values: 1x90 }
      - { series: 'unmoor_drains_waiting{job="unmoor",instance="b",reason="no-room"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_drains_waiting{job="unmoor-well",instance="a",reason="batch-running"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_drains_waiting{job="unmoor-stale",instance="b",reason="no-room"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorDrainHasNoRoom, eval_time: 9m, exp_alerts: [] }
      - alertname: UnmoorDrainHasNoRoom
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor }
            exp_annotations:
              summary: "Work stays on a draining node, since no other can take it."

  - name: UnmoorDrainNotComplete
    interval: 1m
    input_series:
      - { series: 'unmoor_drains{job="unmoor",instance="a",state="canceled"}', values: 1x90 }
      - { series: 'unmoor_drains{job="unmoor",instance="b",state="canceled"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_drains{job="unmoor-well",instance="a",state="complete"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_drains{job="unmoor-stale",instance="b",state="canceled"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorDrainNotComplete, eval_time: 9m, exp_alerts: [] }
      - alertname: UnmoorDrainNotComplete
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor }
            exp_annotations:
              summary: "A drain ended with work or a claim left. Do not power that machine off."

  - name: UnmoorNodesLost
    interval: 1m
    input_series:
      - { series: 'unmoor_nodes{job="unmoor",instance="a",status="down"}', values: 0+1x90 }
      - { series: 'unmoor_nodes{job="unmoor",instance="b",status="down"}', values: 0+1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_nodes{job="unmoor-well",instance="a",status="down"}', values: 9x90 }
      - { series: 'unmoor_view_current{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_nodes{job="unmoor-stale",instance="b",status="down"}', values: 0+1x90 }
      - { series: 'unmoor_view_current{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - alertname: UnmoorNodesLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor }
            exp_annotations:
              summary: "Several nodes were lost within 10 minutes."

  - name: UnmoorDown
    interval: 1m
    input_series:
      - { series: 'up{job="unmoor",instance="a"}', values: 0x90 }
      - { series: 'up{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'up{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'up{job="unmoor-well",instance="b"}', values: 1x90 }
    alert_rule_test:
      - { alertname: UnmoorDown, eval_time: 1m, exp_alerts: [] }
      - alertname: UnmoorDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "No unmoor server can be scraped, so no other alert can fire."

  - name: UnmoorServerDown
    interval: 1m
    input_series:
      - { series: 'up{job="unmoor",instance="a"}', values: 0x90 }
      - { series: 'up{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'up{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'up{job="unmoor-well",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorServerDown, eval_time: 9m, exp_alerts: [] }
      - alertname: UnmoorServerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor, instance: a }
            exp_annotations:
              summary: "Server a cannot be scraped. Another can."

  - name: UnmoorNoLeader
    interval: 1m
    input_series:
      - { series: 'unmoor_has_leader{job="unmoor",instance="a"}', values: 0x90 }
      - { series: 'unmoor_has_leader{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_feed_lost{job="unmoor",instance="a"}', values: 0x90 }
      - { series: 'unmoor_feed_lost{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_has_leader{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'unmoor_has_leader{job="unmoor-well",instance="b"}', values: 1x90 }
    alert_rule_test:
      - { alertname: UnmoorNoLeader, eval_time: 1m, exp_alerts: [] }
      - alertname: UnmoorNoLeader
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "No server leads, so nothing moves. See /v1/agent/health."

  - name: UnmoorFeedLost
    interval: 1m
    input_series:
      - { series: 'unmoor_feed_lost{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_feed_lost{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_feed_lost{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'unmoor_feed_lost{job="unmoor-well",instance="b"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorFeedLost, eval_time: 1m, exp_alerts: [] }
      - alertname: UnmoorFeedLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "unmoor cannot follow its scheduler, so nothing moves and no service is watched."

  - name: UnmoorCommitHung
    interval: 1m
    input_series:
      - { series: 'unmoor_store_stalled{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_store_stalled{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_store_stalled{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="b"}', values: 0x90 }
      - { series: 'unmoor_store_stalled{job="unmoor-stale",instance="b"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorCommitHung, eval_time: 0m, exp_alerts: [] }
      - alertname: UnmoorCommitHung
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "A commit hangs, or the engine has given up. Check the disk, and see /v1/agent/health."

  - name: UnmoorStoreFailing
    interval: 1m
    input_series:
      - { series: 'unmoor_store_failing{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_store_failing{job="unmoor",instance="b"}', values: 1x90 }
      - { series: 'unmoor_store_stalled{job="unmoor",instance="a"}', values: 0x90 }
      - { series: 'unmoor_store_stalled{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_store_failing{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_store_stalled{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="b"}', values: 0x90 }
      - { series: 'unmoor_store_failing{job="unmoor-stale",instance="b"}', values: 1x90 }
      - { series: 'unmoor_store_stalled{job="unmoor-stale",instance="b"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorStoreFailing, eval_time: 0m, exp_alerts: [] }
      - alertname: UnmoorStoreFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "Writes are refused. Check the store, and see /v1/agent/health."

  - name: UnmoorActorsNotRunning
    interval: 1m
    input_series:
      - { series: 'unmoor_actor_running{job="unmoor",instance="a",actor="scheduler"}', values: 0x90 }
      - { series: 'unmoor_actor_running{job="unmoor",instance="b",actor="scheduler"}', values: 0x90 }
      - { series: 'unmoor_actor_running{job="unmoor",instance="a",actor="collector"}', values: 0x90 }
      - { series: 'unmoor_actor_running{job="unmoor",instance="b",actor="collector"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_actor_running{job="unmoor-well",instance="a",actor="scheduler"}', values: 1x90 }
      - { series: 'unmoor_actor_running{job="unmoor-well",instance="b",actor="scheduler"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="b"}', values: 0x90 }
      - { series: 'unmoor_actor_running{job="unmoor-stale",instance="b",actor="scheduler"}', values: 0x90 }
      - { series: 'unmoor_actor_running{job="unmoor-stale",instance="b",actor="collector"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorActorsNotRunning, eval_time: 1m, exp_alerts: [] }
      - alertname: UnmoorActorsNotRunning
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor }
            exp_annotations:
              summary: "Actors of the leader are not running: 2. /v1/agent/health has the error."

  - name: UnmoorThreadsAbandoned
    interval: 1m
    input_series:
      - { series: 'unmoor_abandoned_threads{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_abandoned_threads{job="unmoor-well",instance="a"}', values: 0x90 }
      - { series: 'unmoor_abandoned_threads{job="unmoor-well",instance="b"}', values: 0x90 }
    alert_rule_test:
      - alertname: UnmoorThreadsAbandoned
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, instance: a }
            exp_annotations:
              summary: "A thread of a is stuck in a loop. Restart that server, and report this with its log."

  - name: UnmoorActorFailing
    interval: 1m
    input_series:
      - { series: 'unmoor_actor_restarts_total{job="unmoor",instance="a",actor="scheduler"}', values: 0+1x90 }
      - { series: 'unmoor_actor_restarts_total{job="unmoor",instance="b",actor="scheduler"}', values: 0+1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_actor_restarts_total{job="unmoor-well",instance="a",actor="scheduler"}', values: 9x90 }
      - { series: 'unmoor_keys_set_aside{job="unmoor-well",instance="a",actor="scheduler"}', values: 0x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="b"}', values: 0x90 }
      - { series: 'unmoor_actor_restarts_total{job="unmoor-stale",instance="b",actor="scheduler"}', values: 0+1x90 }
      - { series: 'unmoor_leader{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - alertname: UnmoorActorFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor, actor: scheduler }
            exp_annotations:
              summary: "Actor scheduler keeps failing. /v1/agent/health has the error."

  - name: UnmoorCommitsSlow
    interval: 1m
    input_series:
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor",instance="a",le="0.1"}', values: 0x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor",instance="b",le="0.1"}', values: 0x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor",instance="a",le="1"}', values: 0+9x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor",instance="b",le="1"}', values: 0+9x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor",instance="a",le="+Inf"}', values: 0+9x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor",instance="b",le="+Inf"}', values: 0+9x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor",instance="b"}', values: 0x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor-well",instance="a",le="0.1"}', values: 0+9x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor-well",instance="a",le="1"}', values: 0+9x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor-well",instance="a",le="+Inf"}', values: 0+9x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="a"}', values: 1x90 }
      - { series: 'unmoor_leader{job="unmoor-well",instance="b"}', values: 0x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor-stale",instance="b",le="0.1"}', values: 0x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor-stale",instance="b",le="1"}', values: 0+9x90 }
      - { series: 'unmoor_commit_seconds_bucket{job="unmoor-stale",instance="b",le="+Inf"}', values: 0+9x90 }
      - { series: 'unmoor_leader{job="unmoor-stale",instance="b"}', values: 0x90 }
    alert_rule_test:
      - { alertname: UnmoorCommitsSlow, eval_time: 9m, exp_alerts: [] }
      - alertname: UnmoorCommitsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: ticket, job: unmoor }
            exp_annotations:
              summary: "Commits take over 100 ms, and every step of a drain waits for them."

  - name: A failover does not begin an alert anew
    interval: 1m
    input_series:
      - { series: 'unmoor_fleet_drain_paused{job="unmoor",instance="a",fleet_drain="5eed"}', values: 1x20 }
      - { series: 'unmoor_fleet_drain_paused{job="unmoor",instance="b",fleet_drain="5eed"}', values: 1x20 }
      - { series: 'unmoor_view_current{job="unmoor",instance="a"}', values: 1x5 0x14 }
      - { series: 'unmoor_view_current{job="unmoor",instance="b"}', values: 0x5 1x14 }
    alert_rule_test:
      - alertname: UnmoorRollPaused
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: page, job: unmoor, fleet_drain: 5eed }
            exp_annotations:
              summary: "A roll is paused. See `unmoor fleet status 5eed`."

  - name: The leader alone has lost its feed, and there is no scrape job
    interval: 1m
    input_series:
      - { series: 'unmoor_feed_lost{job="other",instance="a"}', values: 1x20 }
      - { series: 'unmoor_feed_lost{job="other",instance="b"}', values: 0x20 }
      - { series: 'unmoor_leader{job="other",instance="a"}', values: 1x20 }
    alert_rule_test:
      - alertname: UnmoorFeedLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: page, job: other }
            exp_annotations:
              summary: "unmoor cannot follow its scheduler, so nothing moves and no service is watched."
      - alertname: UnmoorDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: "No unmoor server can be scraped, so no other alert can fire."
