# The watcher, which adds a route as soon as its flag is set. compose.yaml runs it.
# The republisher's job has its own Dockerfile, which the Image workflow builds.

# The full image has git, which pip needs to fetch orgpipes.
FROM python:3.13 AS build
WORKDIR /build
COPY requirements.txt constraints.txt ./
RUN python -m venv /opt/orgpipes
RUN /opt/orgpipes/bin/pip install --no-cache-dir --requirement requirements.txt
# Only the sandbox uses this large package, to install its servers.
RUN /opt/orgpipes/bin/pip uninstall --yes py-rattler

FROM python:3.13-slim
COPY --from=build /opt/orgpipes /opt/orgpipes
ENV PATH=/opt/orgpipes/bin:$PATH
WORKDIR /project
# The image has no Pulumi and no login to the state. The watcher reads the stack's config from these files.
COPY --chown=65532:65532 Pulumi.yaml Pulumi.*.yaml ./
USER 65532:65532
EXPOSE 9464
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
  CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:9464/healthz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["orgpipes", "watch", "--apply", "--metrics", "0.0.0.0:9464"]
CMD ["--stack", "prod"]
