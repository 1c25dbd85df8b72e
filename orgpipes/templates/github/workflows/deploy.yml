# Brings the broker and Google Cloud in line with the database and the stack's config.
name: Deploy

on:
  repository_dispatch:
    types: [orgs-changed]
  schedule:
    - cron: "2-59/5 * * * *" # off the hour, when GitHub delays schedules most
  workflow_dispatch:
    inputs:
      expect:
        description: The plan digest of a reviewed preview. Any other plan is refused.
      allow-removal:
        description: How many orgs may lose routes in this one run.

# One at a time, and never cancelled midway, which would leave the stack locked.
concurrency:
  group: deploy
  cancel-in-progress: false

permissions: {}

defaults:
  run:
    shell: bash

env:
  STACK: ${{ vars.ORGPIPES_STACK }}
  PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}

jobs:
  deploy:
    if: vars.ORGPIPES_STACK
    runs-on: ${{ vars.ORGPIPES_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    environment: orgpipes-deploy
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          ref: ${{ github.ref }} # the branch as it is now, so a late or repeated run undoes nothing
      - uses: ./.github/actions/setup
        with:
          identity-provider: ${{ vars.GOOGLE_IDENTITY_PROVIDER }}
          service-account: ${{ vars.GOOGLE_SERVICE_ACCOUNT }}
      - run: orgpipes deploy --stack "$STACK" ${EXPECT:+--expect "$EXPECT"}
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
          ORGPIPES_ALLOW_BROKER_VERSION: ${{ vars.ORGPIPES_ALLOW_BROKER_VERSION }}
          ORGPIPES_ALLOW_REMOVAL: ${{ inputs.allow-removal }}
          EXPECT: ${{ inputs.expect }}
