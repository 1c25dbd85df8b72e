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

env:
  STACK: ${{ vars.ORGPIPES_STACK }}
  PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}

jobs:
  verify:
    if: vars.ORGPIPES_STACK
    runs-on: ${{ vars.ORGPIPES_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 15
    environment: orgpipes-read
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          identity-provider: ${{ vars.GOOGLE_IDENTITY_PROVIDER }}
          service-account: ${{ vars.GOOGLE_SERVICE_ACCOUNT }}
      - run: orgpipes verify --format markdown --stack "$STACK" >> "$GITHUB_STEP_SUMMARY"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
          ORGPIPES_ALLOW_BROKER_VERSION: ${{ vars.ORGPIPES_ALLOW_BROKER_VERSION }}
