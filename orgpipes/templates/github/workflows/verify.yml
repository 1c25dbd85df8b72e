# Compares the broker with the database, and fails on a finding. Its credentials can only read.
name: Verify

on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  verify:
    if: vars.ORGPIPES_STACK
    runs-on: ${{ vars.ORGPIPES_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 15
    environment: orgpipes-read
    permissions:
      contents: read
      id-token: write
    env:
      STACK: ${{ vars.ORGPIPES_STACK }}
      PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
      ORGPIPES_ALLOW_BROKER_VERSION: ${{ vars.ORGPIPES_ALLOW_BROKER_VERSION }}
    steps:
      - uses: actions/checkout@d23441a48e516b6c34aea4fa41551a30e30af803 # v6.1.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          identity-provider: ${{ vars.GOOGLE_IDENTITY_PROVIDER }}
          service-account: ${{ vars.GOOGLE_SERVICE_ACCOUNT }}
      - name: Doctor
        continue-on-error: true # the findings are wanted most when something is wrong
        run: orgpipes doctor --read-only --stack "$STACK"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
      - name: Verify
        run: orgpipes verify --format markdown --stack "$STACK" >> "$GITHUB_STEP_SUMMARY"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
      - name: Warn before GitHub turns the schedules off
        if: ${{ !cancelled() && !github.event.repository.private }}
        run: |
          days=$(( ($(date +%s) - $(git log -1 --format=%ct)) / 86400 ))
          if [ "$days" -ge 50 ]; then
            echo "::error::No commit for $days days. At 60, GitHub turns off Deploy and Verify." \
              "Push a commit, which may be empty, or make the repository private."
            exit 1
          fi
