# Builds the republisher's image from the installed orgpipes, and puts its digest on a branch.
# Merging that branch rolls the image out.
name: Image

on: workflow_dispatch

concurrency:
  group: ${{ github.workflow }}

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  image:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    environment: orgpipes-image
    permissions:
      contents: write
      id-token: write
    env:
      STACK: ${{ vars.ORGPIPES_STACK }}
      PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
    steps:
      - uses: actions/checkout@d23441a48e516b6c34aea4fa41551a30e30af803 # v6.1.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          identity-provider: ${{ vars.GOOGLE_IDENTITY_PROVIDER }}
          service-account: ${{ vars.GOOGLE_SERVICE_ACCOUNT }}
      - name: Build and push
        run: |
          repository=$(pulumi stack output republisher --json --stack "$STACK" | jq -er .imageRepository)
          context=$(python -c 'import republisher_job; print(republisher_job.__path__[0])')
          gcloud auth configure-docker "${repository%%/*}" --quiet
          docker buildx build "$context" --platform linux/amd64 --provenance=false --push \
            --tag "$repository/job:$GITHUB_SHA" --metadata-file "$RUNNER_TEMP/image.json"
          digest=$(jq -er '."containerimage.digest"' "$RUNNER_TEMP/image.json")
          pulumi config set --plaintext --path republisher.image "$repository/job@$digest" --stack "$STACK"
      # Not to the main branch: a workflow's own push starts no deploy, and scheduled ones would refuse it.
      - name: Put the digest on a branch
        run: |
          git diff --quiet && exit
          gh auth setup-git
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          git commit --all --message "Update the republisher's image"
          git push --force origin HEAD:refs/heads/republisher-image
          echo "To roll it out, open and merge $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/compare/republisher-image" \
            >> "$GITHUB_STEP_SUMMARY"
        env:
          GH_TOKEN: ${{ github.token }}
