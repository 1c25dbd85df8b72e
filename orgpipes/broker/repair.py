"""The changes that Pulumi cannot make, because its state already agrees with the program.

Nothing here can delete a queue, an exchange or a retry binding.
"""

from collections.abc import Iterable
from urllib.parse import quote

from orgpipes import proca
from orgpipes.broker.bodies import body
from orgpipes.broker.management import Management
from orgpipes.settings.config import Config
from orgpipes.topology import names
from orgpipes.topology.fleet import fleet_for
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, Removable, Value, Vhost

_COLLECTIONS = {Exchange: "exchanges", Queue: "queues", Policy: "policies"}


def restore(config: Config, values: Iterable[Value]) -> None:
    api = Management(config)
    for value in values:
        match value:
            case Vhost():
                api.call("PUT", "vhosts", value.name)
            case Binding():
                api.call("POST", *_binding(api, value), json=body(value))
            case Login() if (org := names.org_of_login(api.vhost, value.name)) is not None:
                password = config.settings.client_password(org)
                api.call("PUT", "users", value.name, json={"password": password, "tags": names.LOGIN_TAG})
                api.call("PUT", "permissions", api.vhost, value.name, json=body(value))
            case _:
                api.call("PUT", _COLLECTIONS[type(value)], api.vhost, value.name, json=body(value))


def remove(config: Config, values: list[Removable]) -> None:
    """Spares what the database wants by now: Proca binds a route as soon as its flag is on."""
    api = Management(config)
    wanted = wanted_now(config, [value for value in values if isinstance(value, Binding)])
    for value in values:
        match value:
            case Binding() if value.is_route and value not in wanted:
                api.call("DELETE", *_binding(api, value), quote(value.key, safe="*"), allow=(404,))
            case Policy():
                api.call("DELETE", "policies", api.vhost, value.name, allow=(404,))
            case Login():
                api.call("DELETE", "users", value.name, allow=(404,))


def rebind_if_wanted(config: Config, routes: list[Binding]) -> list[Binding]:
    """After unbinding: a flag may have come back on meanwhile, and we may have undone Proca's binding."""
    wanted = wanted_now(config, routes)
    back = [route for route in routes if route in wanted]
    restore(config, back)
    return back


def wanted_now(config: Config, among: list[Binding] | None = None) -> set[Binding]:
    """The routes that a fresh read of the database asks for. With `among`, only those."""
    if among == []:
        return set()
    wanted = fleet_for(proca.read(config.settings), config.settings).routes()
    return wanted if among is None else wanted.intersection(among)


def _binding(api: Management, binding: Binding) -> tuple[str, ...]:
    return "bindings", api.vhost, "e", binding.source, "q", binding.destination
