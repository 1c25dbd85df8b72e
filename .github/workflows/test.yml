# The whole suite on what real stacks use: Pulumi's official RabbitMQ plugin and a current engine.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", rabbitmq: "3.13", queue-type: classic }
          - { python: "3.12", rabbitmq: "4.2", queue-type: quorum }
          - { python: "3.13", rabbitmq: "4.2", queue-type: classic }
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      ORGPIPES_SANDBOX_RABBITMQ: ${{ matrix.rabbitmq }}
      ORGPIPES_SANDBOX_QUEUE_TYPE: ${{ matrix.queue-type }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: google-github-actions/setup-gcloud@v3
        with:
          install_components: pubsub-emulator
      - uses: pulumi/actions@v7
      - name: Install the official plugin
        run: |
          pulumi plugin install resource rabbitmq "$(sed -n 's/^pulumi.rabbitmq==//p' constraints.txt)"
          echo "ORGPIPES_SANDBOX_PULUMI=$(dirname "$(readlink -f "$(command -v pulumi)")")" >> "$GITHUB_ENV"
      - run: .ci/run
