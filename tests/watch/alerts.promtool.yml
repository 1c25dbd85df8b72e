# The alert rules over their real time spans: promtool test rules tests/watch/alerts.promtool.yml
# conda-forge's Prometheus has no promtool, so test_prometheus.py fires each rule with the spans shortened.
rule_files: [../../orgpipes/templates/alerts.yml]
tests:
  - name: two watchers give one alert, and a queue with a consumer gives none
    interval: 1m
    input_series:
      - {series: 'orgpipes_org_info{instance="a",org="1",name="one"}', values: 1+0x20}
      - {series: 'orgpipes_waiting_messages{instance="a",org="1",queue="cus.1.deliver"}', values: 5+0x20}
      - {series: 'orgpipes_waiting_messages{instance="b",org="1",queue="cus.1.deliver"}', values: 5+0x20}
      - {series: 'orgpipes_consumers{instance="a",org="1",queue="cus.1.deliver"}', values: 0+0x20}
      - {series: 'orgpipes_consumers{instance="b",org="1",queue="cus.1.deliver"}', values: 0+0x20}
      - {series: 'orgpipes_waiting_messages{instance="a",org="2",queue="cus.2.deliver"}', values: 5+0x20}
      - {series: 'orgpipes_consumers{instance="a",org="2",queue="cus.2.deliver"}', values: 1+0x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: OrgpipesQueueUnread}
      - eval_time: 15m
        alertname: OrgpipesQueueUnread
        exp_alerts:
          - exp_labels: {severity: warning, org: "1", queue: cus.1.deliver}
            exp_annotations:
              summary: Nobody reads org 1's queue cus.1.deliver, which holds 5 messages.
              runbook: orgpipes verify
              org_name: one

  # Org 1 fails for ten hours at a steady rate. Org 2 has one burst. Org 3 gets no new messages, and its
  # backlog dips whenever it is back in the work queue. The watcher restarts at minute 300.
  - name: a steady outage fires for as long as it lasts, and one burst does not
    interval: 1m
    input_series:
      - {series: 'orgpipes_retrying_messages{org="1"}', values: 10+10x299 stale _ 3030+10x298 0+0x10}
      - {series: 'orgpipes_retrying_messages{org="2"}', values: 500+0x9 0+0x600}
      - {series: 'orgpipes_retrying_messages{org="3"}', values: 77+0x199 0 77+0x98 stale _ 77+0x298 0+0x10}
    alert_rule_test:
      - {eval_time: 19m, alertname: OrgpipesRetriesGrowing}
      - eval_time: 20m
        alertname: OrgpipesRetriesGrowing
        exp_alerts:
          - exp_labels: &one {severity: warning, org: "1"}
            exp_annotations:
              summary: Org 1 has 210 messages retrying, and they keep failing.
              <<: &about_one {runbook: orgpipes retries show --org 1, org_name: ""}
          - &three
            exp_labels: {severity: warning, org: "3"}
            exp_annotations:
              summary: Org 3 has 77 messages retrying, and they keep failing.
              runbook: orgpipes retries show --org 3
              org_name: ""
      - eval_time: 200m
        alertname: OrgpipesRetriesGrowing
        exp_alerts:
          - exp_labels: *one
            exp_annotations: {summary: "Org 1 has 2010 messages retrying, and they keep failing.", <<: *about_one}
          - *three
      - eval_time: 301m
        alertname: OrgpipesRetriesGrowing
        exp_alerts:
          - exp_labels: *one
            exp_annotations: {summary: "Org 1 has 3000 messages retrying, and they keep failing.", <<: *about_one}
          - *three
      - eval_time: 600m
        alertname: OrgpipesRetriesGrowing
        exp_alerts:
          - exp_labels: *one
            exp_annotations: {summary: "Org 1 has 6010 messages retrying, and they keep failing.", <<: *about_one}
          - *three
      - {eval_time: 606m, alertname: OrgpipesRetriesGrowing}

  - name: a finding about retries fires while it lasts, through a look that misses it
    interval: 1m
    input_series:
      - {series: 'orgpipes_org_info{org="1",name="one"}', values: 1+0x250}
      - {series: 'orgpipes_org_findings{org="1",code="endpoint-down"}', values: 1+0x234 stale 1+0x4 stale}
      - {series: 'orgpipes_org_findings{org="1",code="fail-queue-blocked"}', values: 1+0x240 stale}
      - {series: 'orgpipes_org_findings{org="2",code="endpoint-down"}', values: _x228 1+0x2 stale}
    alert_rule_test:
      - eval_time: 240m
        alertname: OrgpipesEndpointDown
        exp_alerts:
          - exp_labels: {severity: critical, org: "1", code: endpoint-down}
            exp_annotations:
              summary: A consumer of org 1 rejects nearly every message, or hangs.
              runbook: orgpipes status --org 1
              org_name: one
      - eval_time: 240m
        alertname: OrgpipesFailQueueBlocked
        exp_alerts:
          - exp_labels: {severity: critical, org: "1", code: fail-queue-blocked}
            exp_annotations:
              summary: "Org 1 has no retries: nothing can leave its fail queue."
              runbook: orgpipes deploy
              org_name: one
      - {eval_time: 246m, alertname: OrgpipesEndpointDown}
      - {eval_time: 246m, alertname: OrgpipesFailQueueBlocked}

  - name: something is unrouted, parked or wrong, and neither a warning nor old messages wake anybody
    interval: 1m
    input_series:
      - {series: 'orgpipes_unrouted_messages{org="1"}', values: 2+0x5}
      - {series: 'orgpipes_unrouted_messages{org="2"}', values: 0+0x5}
      - {series: 'orgpipes_parked_messages{org="1"}', values: 0+0x5}
      - {series: 'orgpipes_parked_messages{org="2"}', values: 3+0x5}
      - {series: 'orgpipes_dead_letters{org="2",cause="maxlen"}', values: 3+0x2 stale}
      - {series: 'orgpipes_org_findings{org="2",code="dead-letters"}', values: 1+0x2 stale}
      # Orgs 1 and 2 each have one recent message, and all of org 3's are old.
      - {series: 'orgpipes_old_messages{org="1",place="unrouted"}', values: 1+0x5}
      - {series: 'orgpipes_old_messages{org="2",place="dead"}', values: 2+0x2 stale}
      - {series: 'orgpipes_unrouted_messages{org="3"}', values: 4+0x5}
      - {series: 'orgpipes_parked_messages{org="3"}', values: 45+0x5}
      - {series: 'orgpipes_dead_letters{org="3",cause="maxlen"}', values: 3+0x5}
      - {series: 'orgpipes_dead_letters{org="3",cause="expired"}', values: 2+0x5}
      - {series: 'orgpipes_org_findings{org="3",code="dead-letters",level="warning"}', values: 1+0x5}
      - {series: 'orgpipes_old_messages{org="3",place="unrouted"}', values: 4+0x5}
      - {series: 'orgpipes_old_messages{org="3",place="parked"}', values: 40+0x5}
      - {series: 'orgpipes_old_messages{org="3",place="dead"}', values: 5+0x5}
      - {series: 'orgpipes_org_findings{org="2",code="new-owner",level="error"}', values: 1+0x7}
      - {series: 'orgpipes_org_findings{code="wrong-stack",level="stop"}', values: 1+0x7}
      - {series: 'orgpipes_org_findings{org="1",code="missing-route",level="error"}', values: 1+0x3 stale}
      - {series: 'orgpipes_org_findings{org="1",code="drift",level="warning"}', values: 1+0x7}
    alert_rule_test:
      - eval_time: 2m
        alertname: OrgpipesMessagesUnrouted
        exp_alerts:
          - exp_labels: {severity: critical, org: "1"}
            exp_annotations:
              summary: 2 messages of org 1 had no route, and are kept in orgpipes.unrouted.
              runbook: orgpipes retries show --unrouted
              org_name: ""
      - eval_time: 2m
        alertname: OrgpipesMessagesParked
        exp_alerts:
          - exp_labels: {severity: warning, org: "2"}
            exp_annotations:
              summary: Org 2 has 3 parked messages, which nothing retries.
              runbook: orgpipes retries show --org 2 --parked
              org_name: ""
      - eval_time: 2m
        alertname: OrgpipesDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, org: "2", code: dead-letters}
            exp_annotations:
              summary: "RabbitMQ has parked messages of org 2 that nobody rejected. maxlen: 3."
              runbook: orgpipes retries show --in org.2.dead
              org_name: ""
      - {eval_time: 8m, alertname: OrgpipesDeadLetters}
      - eval_time: 7m
        alertname: OrgpipesErrorFound
        exp_alerts:
          - exp_labels: {severity: critical, org: "2", code: new-owner, level: error}
            exp_annotations:
              summary: The finding new-owner of org 2 has lasted. Routes may be missing.
              runbook: orgpipes verify
              org_name: ""
          - exp_labels: {severity: critical, code: wrong-stack, level: stop}
            exp_annotations:
              summary: The finding wrong-stack has lasted. Routes may be missing.
              runbook: orgpipes verify
              org_name: ""

  - name: a read that hangs, but not a short outage
    interval: 1m
    input_series:
      - {series: 'orgpipes_source_up{instance="a",source="database"}', values: 1+0x6 0 0 1}
      - {series: 'orgpipes_source_up{instance="a",source="broker"}', values: 1+0x9}
      - {series: 'orgpipes_source_last_success_timestamp_seconds{instance="a",source="broker"}', values: 0+0x9}
    alert_rule_test:
      - {eval_time: 8m, alertname: OrgpipesWatcherDown}
      - eval_time: 8m
        alertname: OrgpipesWatcherBlind
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, source: broker}
            exp_annotations: {summary: orgpipes watch on a cannot read its source broker., runbook: orgpipes doctor}
      - eval_time: 17m
        alertname: OrgpipesWatcherDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No orgpipes watch answers, so no other alert here can fire.
              runbook: journalctl -u orgpipes-watch -n 20
