name: Set up orgpipes
description: Installs orgpipes and Pulumi, and logs in to Google Cloud without a key.

inputs:
  identity-provider:
    description: The workload identity provider's full name.
    required: true
  service-account:
    description: The address of the service account to act as.
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        cache: pip
    - run: python -m pip install -r requirements.txt
      shell: bash
    - uses: pulumi/actions@v7 # with no command, it only installs the engine
    - uses: actions/cache@v5
      with:
        path: ~/.pulumi/plugins
        key: pulumi-plugins-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('requirements.txt') }}
    # Last, so that no installer runs with the credentials.
    - uses: google-github-actions/auth@v3
      with:
        workload_identity_provider: ${{ inputs.identity-provider }}
        service_account: ${{ inputs.service-account }}
