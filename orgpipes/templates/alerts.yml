# Prometheus rules for `orgpipes watch --metrics HOST:PORT`. Add this file to `rule_files`.
# The runbook has a row for each alert. `max without (instance)` gives one alert from two watchers.
# The `_over_time` functions keep an alert firing through a short dip, or a restart of the watcher.
groups:
  - name: orgpipes
    rules:
      - alert: OrgpipesQueueUnread
        expr: >-
          max without (instance) (last_over_time(orgpipes_waiting_messages[5m])) > 0
          and max without (instance) (last_over_time(orgpipes_consumers[5m])) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Nobody reads org {{ $labels.org }}'s queue {{ $labels.queue }}, which holds {{ $value }} messages."
          runbook: "orgpipes verify"
          org_name: &org_name >-
            {{ with printf "orgpipes_org_info{org='%s'}" $labels.org | query }}{{ . | first | label "name" }}{{ end }}

      # A message stays in the fail queue for one delay, so a backlog that lasts is failing again and again.
      # Raise the 10 for an org so large that this many ordinary retries are always under way.
      - alert: OrgpipesRetriesGrowing
        expr: max without (instance) (max_over_time(orgpipes_retrying_messages[5m])) >= 10
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "Org {{ $labels.org }} has {{ $value }} messages retrying, and they keep failing."
          runbook: "orgpipes retries show --org {{ $labels.org }}"
          org_name: *org_name

      - alert: OrgpipesEndpointDown
        expr: max without (instance) (max_over_time(orgpipes_org_findings{code="endpoint-down"}[5m]))
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "A consumer of org {{ $labels.org }} rejects nearly every message, or hangs."
          runbook: "orgpipes status --org {{ $labels.org }}"
          org_name: *org_name

      - alert: OrgpipesFailQueueBlocked
        expr: max without (instance) (max_over_time(orgpipes_org_findings{code="fail-queue-blocked"}[5m]))
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Org {{ $labels.org }} has no retries: nothing can leave its fail queue."
          runbook: "orgpipes deploy"
          org_name: *org_name

      # Messages that failed over 7 days ago are old. They alone keep none of the next three firing.
      - alert: OrgpipesDeadLetters
        expr: >-
          max without (instance) (max_over_time(orgpipes_org_findings{code="dead-letters"}[5m]))
          unless ignoring (code, level)
          sum without (cause) (max without (instance) (last_over_time(orgpipes_dead_letters[5m])))
          <= max without (instance, place) (last_over_time(orgpipes_old_messages{place="dead"}[5m]))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            RabbitMQ has parked messages of org {{ $labels.org }} that nobody rejected.
            {{- range printf "max by (cause) (orgpipes_dead_letters{org='%s'})" $labels.org | query | sortByLabel "cause" }}
            {{ .Labels.cause }}: {{ .Value }}.{{ end }}
          runbook: "orgpipes retries show --in org.{{ $labels.org }}.dead"
          org_name: *org_name

      - alert: OrgpipesMessagesParked
        expr: >-
          max without (instance) (last_over_time(orgpipes_parked_messages[5m])) > 0
          unless max without (instance) (last_over_time(orgpipes_parked_messages[5m]))
          <= sum without (place) (max without (instance) (last_over_time(orgpipes_old_messages{place=~"parked|dead"}[5m])))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Org {{ $labels.org }} has {{ $value }} parked messages, which nothing retries."
          runbook: "orgpipes retries show --org {{ $labels.org }} --parked"
          org_name: *org_name

      - alert: OrgpipesMessagesUnrouted
        expr: >-
          max without (instance) (last_over_time(orgpipes_unrouted_messages[5m])) > 0
          unless max without (instance) (last_over_time(orgpipes_unrouted_messages[5m]))
          <= max without (instance, place) (last_over_time(orgpipes_old_messages{place="unrouted"}[5m]))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} messages of org {{ $labels.org }} had no route, and are kept in orgpipes.unrouted."
          runbook: "orgpipes retries show --unrouted"
          org_name: *org_name

      - alert: OrgpipesErrorFound
        expr: max without (instance) (max_over_time(orgpipes_org_findings{level=~"stop|error"}[2m]))
        for: 7m
        labels:
          severity: critical
        annotations:
          summary: >-
            The finding {{ $labels.code }}{{ with $labels.org }} of org {{ . }}{{ end }} has lasted.
            Routes may be missing.
          runbook: "orgpipes verify"
          org_name: *org_name

      # Keep the 300 seconds well above --interval and --broker-interval.
      - alert: OrgpipesWatcherBlind
        expr: >-
          orgpipes_source_up == 0
          or time() - orgpipes_source_last_success_timestamp_seconds > 300
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "orgpipes watch on {{ $labels.instance }} cannot read its source {{ $labels.source }}."
          runbook: "orgpipes doctor"

      - alert: OrgpipesWatcherDown
        expr: absent(orgpipes_source_up)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No orgpipes watch answers, so no other alert here can fire."
          runbook: "journalctl -u orgpipes-watch -n 20"
