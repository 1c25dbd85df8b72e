name: orgpipes
description: Proca's RabbitMQ topology, from the org flags in its database, and the Pub/Sub republisher
runtime:
  name: python
  options:
    toolchain: pip
# No key is marked `secret`: current engines would then refuse its empty default.
config:
  databaseUrl:
    description: Proca's Postgres; set it with --secret. Empty means the DATABASE_URL variable.
    type: string
    default: ""
  amqpUrl:
    description: The broker, for commands that move messages; set it with --secret. Empty means the AMQP_URL variable.
    type: string
    default: ""
  vhost:
    description: The virtual host that Proca uses.
    type: string
    default: proca
  manageVhost:
    description: Create the vhost. It is never deleted.
    type: boolean
    default: false
  topology:
    description: Whether this stack holds the RabbitMQ half.
    type: boolean
    default: true
  protect:
    description: Refuse `pulumi destroy` and `topology false`, which unbind every route.
    type: boolean
    default: true
  systemDeliver:
    description: Declare the shared queue system.deliver and bind every org's system events to it.
    type: boolean
    default: true
  catchUnrouted:
    description: Keep confirmations and retries that find no route, in the queue orgpipes.unrouted.
    type: boolean
    default: true
  retryDelaySeconds:
    description: How long a rejected message waits before it returns to its queue.
    type: integer
    default: 30
  retryLimit:
    description: "`orgpipes watch --apply` parks a message that was rejected this often. 0 means no limit."
    type: integer
    default: 0
  retryBackoff:
    description: Longer delays for orgs whose fail queue is deep, as a list of depth and delaySeconds.
    default: []
  retryPolicy:
    description: How the retry policy lives beside other policies, with priority, carry and shadow.
    default: {}
  massRemoval:
    description: When a run takes routes from too many orgs, with maxOrgs, maxShare and alwaysAllow.
    default: {}
  orgs:
    description: Settings by org id, with retryDelaySeconds, retryLimit, extraQueues and the client keys.
    default: {}
  clientSecret:
    description: The random secret from which the passwords of external clients are derived; set it with --secret.
    type: string
    default: ""
  republisher:
    description: The Pub/Sub topics and the Cloud Run job. Empty means that they are not declared.
    default: {}
