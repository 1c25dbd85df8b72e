# Shows on a pull request what merging it would deploy. Its credentials can only read.
name: Preview

on: pull_request

concurrency:
  group: ${{ github.workflow }} ${{ github.ref }}
  cancel-in-progress: true

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  preview:
    # A fork gets neither the secrets nor a Google login.
    if: vars.ORGPIPES_STACK && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ vars.ORGPIPES_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 30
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
        run: orgpipes doctor --read-only --stack "$STACK"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
      - name: Preview
        if: ${{ !cancelled() }} # the reviewer needs the plan most when the doctor foresees a stop
        run: orgpipes deploy --preview --format markdown --stack "$STACK" >> "$GITHUB_STEP_SUMMARY"
        env:
          DATABASE_URL: ${{ secrets.DATABASE_URL }}
          RABBITMQ_ENDPOINT: ${{ vars.RABBITMQ_ENDPOINT }}
          RABBITMQ_USERNAME: ${{ secrets.RABBITMQ_USERNAME }}
          RABBITMQ_PASSWORD: ${{ secrets.RABBITMQ_PASSWORD }}
