"""Declares over AMQP what Proca declares, spelled out here and not taken from the product."""

EVERY_ROUTE = (
    ("confirm.supporter", "wrk.N.email.supporter"),
    ("confirm.supporter", "cus.N.confirm.supporter"),
    ("confirm.action", "cus.N.confirm.action"),
    ("deliver", "wrk.N.email.supporter"),
    ("deliver", "wrk.N.sqs"),
    ("deliver", "wrk.N.webhook"),
    ("deliver", "cus.N.deliver"),
    ("event", "wrk.N.sqs"),
    ("event", "wrk.N.webhook"),
    ("event", "cus.N.deliver"),
)
DELIVER = ("deliver", "cus.N.deliver")


def declare(channel, org, *routes):
    """Each route is a stage and a queue, with N or the number for the org id."""
    fail, retry = f"org.{org}.fail", f"org.{org}.retry"
    for stage in ("confirm.supporter", "confirm.action", "deliver", "event"):
        channel.exchange_declare(f"org.{org}.{stage}", "topic", durable=True)
    channel.exchange_declare(fail, "fanout", durable=True)
    channel.exchange_declare(retry, "direct", durable=True)
    channel.queue_declare(fail, durable=True, arguments={"x-dead-letter-exchange": retry})
    channel.queue_bind(fail, fail, "")
    channel.queue_declare("system.deliver", durable=True)
    channel.queue_bind("system.deliver", f"org.{org}.event", "system.*")
    for stage, queue in routes:
        name = queue.replace("N", str(org))
        arguments = {"x-dead-letter-exchange": fail, "x-dead-letter-routing-key": name}
        channel.queue_declare(name, durable=True, arguments=arguments)
        channel.queue_bind(name, retry, name)
        channel.queue_bind(name, f"org.{org}.{stage}", "#")
