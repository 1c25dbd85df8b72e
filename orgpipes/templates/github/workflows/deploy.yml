# A merge deploys everything. Every other run only follows the database, unless it is given a plan's digest.
name: Deploy

on:
  push:
    branches: [main]
  repository_dispatch:
    types: [orgs-changed]
  schedule:
    # Off the hour, when GitHub delays schedules most. Once `orgpipes watch --apply` runs, use "7 * * * *".
    - cron: "2-59/5 * * * *"
  workflow_dispatch:
    inputs:
      expect:
        description: The plan digest of a reviewed preview. Any other plan is refused.
      allow-removal:
        description: How many orgs may lose routes in this one run.
      allow-new-owner:
        description: The ids that now stand for other orgs, such as 7,9.
      allow-new-stack:
        description: This stack's name, to take over a vhost that another stack manages.
      unlock:
        description: First remove the lock of a killed run. Be sure that nobody is deploying.
        type: boolean

# The job's queue, below, holds 100 runs and then cancels new ones. So the runs that only follow the database
# first pass through this group, one at a time. They all do the same, and a newer one replaces a waiting one.
# A merge, or a run with an input, has a group to itself and passes at once.
concurrency:
  group: >-
    ${{ github.workflow }} ${{
    (github.event_name == 'push' || inputs.expect || inputs.unlock
    || inputs.allow-removal || inputs.allow-new-owner || inputs.allow-new-stack)
    && github.run_id || 'following the database' }}
  cancel-in-progress: false

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  deploy:
    if: vars.ORGPIPES_STACK
    runs-on: ${{ vars.ORGPIPES_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    environment: orgpipes-deploy
    # One at a time, and never cancelled midway, which would leave the stack locked.
    concurrency:
      group: ${{ github.workflow }}
      cancel-in-progress: false
      queue: max # by default a scheduled run would cancel a merge that is waiting
    permissions:
      contents: read
      id-token: write
    env:
      STACK: ${{ vars.ORGPIPES_STACK }}
      PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
      REVIEWED: ${{ github.event_name == 'push' || inputs.expect != '' }}
      # The doctor foresees what would stop the deploy, so both steps get the overrides.
      ORGPIPES_ALLOW_BROKER_VERSION: ${{ vars.ORGPIPES_ALLOW_BROKER_VERSION }}
      ORGPIPES_ALLOW_REMOVAL: ${{ inputs.allow-removal }}
      ORGPIPES_ALLOW_NEW_OWNER: ${{ inputs.allow-new-owner }}
      ORGPIPES_ALLOW_NEW_STACK: ${{ inputs.allow-new-stack }}
    steps:
      - uses: actions/checkout@d23441a48e516b6c34aea4fa41551a30e30af803 # v6.1.0
        with:
          persist-credentials: false
          ref: ${{ github.ref }} # the branch as it is now, so a late or repeated run undoes nothing
      - uses: ./.github/actions/setup
        with:
          identity-provider: ${{ vars.GOOGLE_IDENTITY_PROVIDER }}
          service-account: ${{ vars.GOOGLE_SERVICE_ACCOUNT }}
      - name: Unlock
        if: inputs.unlock
        run: pulumi cancel --yes --stack "$STACK"
      - name: Doctor
        # A fault in Google Cloud must not keep a new route from the broker.
        continue-on-error: ${{ env.REVIEWED != 'true' }}
        run: orgpipes doctor --stack "$STACK"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
          AMQP_URL: ${{ secrets.AMQP_URL }}
      - name: Deploy
        run: |
          options=(--format markdown --stack "$STACK" --expect "$EXPECT")
          [ "$REVIEWED" = true ] || options+=(--unreviewed)
          orgpipes deploy "${options[@]}" | tee --append "$GITHUB_STEP_SUMMARY"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
          AMQP_URL: ${{ secrets.AMQP_URL }}
          EXPECT: ${{ inputs.expect }}
