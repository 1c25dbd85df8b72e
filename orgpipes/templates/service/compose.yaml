# Start it, and update it after each change to this folder, with: docker compose up --detach --build
services:
  watch:
    build: .
    # The stack and its variables belong together, so change these two lines together.
    command: ["--stack", "prod"]
    env_file: /etc/orgpipes/prod.env
    ports:
      - "127.0.0.1:9464:9464" # the metrics have no login, and they name the orgs
    restart: unless-stopped
    stop_grace_period: 1m # on SIGTERM, it finishes the write or move in hand
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local # unlike the default driver, this one rotates its files
