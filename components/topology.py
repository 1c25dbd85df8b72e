"""One component for each org's objects, and one for the shared ones.

Pulumi may delete only what holds no message and that no retrying message needs: routes, logins, and the
policies of delays other than the default. Everything else is retained from its first run.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pulumi
import pulumi_rabbitmq as rabbitmq

from orgpipes.errors import Refusal
from orgpipes.stack import state
from orgpipes.topology import names
from orgpipes.topology.live import NOTHING
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, Topology, Value, is_safeguard

_VHOST_SETTINGS = ["description", "defaultQueueType", "tracing", "maxConnections", "maxQueues"]

Needs = Iterable[pulumi.Resource | None]  # None where an org is declared as a failed run left it


@dataclass(frozen=True)
class SharedArgs:
    vhost: str
    topology: Topology
    protect: bool
    prefix: str = ""  # of the resources' names; each vhost in one program needs its own
    before_delete: pulumi.ResourceHook | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class OrgArgs:
    id: int
    topology: Topology
    vhost: str
    ready: pulumi.Output[str]  # SharedTopology.ready
    passwords: Mapping[str, str] = field(default_factory=dict, repr=False)  # by the login's name
    prefix: str = ""
    before_delete: pulumi.ResourceHook | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for login in self.topology.logins:
            if not (isinstance(self.passwords, Mapping) and self.passwords.get(login.name)):
                raise Refusal(
                    f"The login {login.name} has no password. Give OrgArgs "
                    "passwords={login.name: password_of(login, settings) for login in topology.logins}"
                )


class SharedTopology(pulumi.ComponentResource):
    def __init__(self, name: str, args: SharedArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__(state.SHARED, name, None, opts)
        topology, children = args.topology, _Children(self, args, None, args.vhost)
        vhosts = [children.vhost(vhost) for vhost in topology.vhosts]
        exchanges = {value.name: children.exchange(value, vhosts) for value in topology.exchanges}
        queues = {value.name: children.queue(value, vhosts) for value in topology.queues}
        bindings = [
            children.binding(value, [exchanges[value.source], queues[value.destination]])
            for value in topology.retry_bindings
        ]
        policies = [children.policy(value, vhosts, args.protect) for value in topology.policies]
        self.resources = [*vhosts, *exchanges.values(), *queues.values(), *bindings, *policies]
        self.resources += children.dead_letters(topology.dead_letters, vhosts)
        self.resources.append(children.protection(args.protect))
        # The vhost's name, once the shared objects exist. Orgs wait on this and not with `depends_on`,
        # because the engine refuses a run that targets a resource and leaves its dependents out.
        self.ready: pulumi.Output[str] = pulumi.Output.from_input(self._when_ready(args.vhost))
        self.register_outputs({"vhost": self.ready, "queues": list(queues)})

    async def _when_ready(self, vhost: str) -> str:
        for resource in self.resources:
            await resource.urn.future()
        return vhost


class OrgTopology(pulumi.ComponentResource):
    def __init__(self, name: str, args: OrgArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__(state.ORG, name, None, opts)
        topology, children = args.topology, _Children(self, args, args.id, args.ready)
        exchanges = {value.name: children.exchange(value) for value in topology.exchanges}
        queues = {value.name: children.queue(value) for value in topology.queues}

        # A route waits for its queue's way back, which waits for the way into the fail queue and out of it.
        fail = names.fail(args.id)
        ways: dict[str, pulumi.Resource] = {}  # by the queue that each leads to
        for way in sorted(topology.retry_bindings, key=lambda binding: binding.destination != fail):
            before = ways.get(fail) or exchanges.get(names.retry(args.id))
            needs = (exchanges.get(way.source), queues.get(way.destination), before)
            ways[way.destination] = children.binding(way, needs)
        routes = []
        for route in topology.routes:
            ready = ways.get(route.destination) or queues.get(route.destination) or ways.get(fail)
            routes.append(children.binding(route, (exchanges.get(route.source), ready)))
        logins = [children.login(login, args.passwords[login.name]) for login in topology.logins]
        self.resources = [*exchanges.values(), *queues.values(), *ways.values(), *routes, *logins]
        self.resources += children.dead_letters(topology.dead_letters, [exchanges.get(fail)])
        self.queues = list(queues)
        self.usernames = [login.name for login in topology.logins]
        self.register_outputs({"queues": self.queues, "usernames": self.usernames})


@dataclass(frozen=True)
class _Children:
    """Declares one component's resources."""

    parent: pulumi.Resource
    args: SharedArgs | OrgArgs
    org: int | None
    vhost_when_ready: pulumi.Input[str]

    def protection(self, protect: bool) -> pulumi.Resource:
        """Declare what `destroy` must delete first. `PROTECTION_NAMES` says why."""
        innermost = self.parent
        for name in state.PROTECTION_NAMES:
            opts = pulumi.ResourceOptions(
                parent=innermost, protect=protect and name == state.PROTECTION_NAMES[-1]
            )
            innermost = pulumi.ComponentResource(state.PROTECTION, self.args.prefix + name, None, opts)
        return innermost

    def vhost(self, vhost: Value) -> pulumi.Resource:
        opts = self._retained(ignore_changes=_VHOST_SETTINGS)
        return rabbitmq.VHost(self._name(vhost), name=vhost.name, opts=opts)

    def dead_letters(self, values: Sequence[Value], needs: Needs) -> list[pulumi.Resource]:
        """Declare the objects that keep dead letters: first the ends, and then the bindings between them."""
        ends = [self.exchange(value, needs) for value in values if isinstance(value, Exchange)]
        ends += [self.queue(value, needs) for value in values if isinstance(value, Queue)]
        return [
            *ends,
            *(self.policy(value, needs, protect=False) for value in values if isinstance(value, Policy)),
            *(self.binding(value, [*needs, *ends]) for value in values if isinstance(value, Binding)),
        ]

    def exchange(self, exchange: Exchange, needs: Needs = ()) -> pulumi.Resource:
        arguments = dict(exchange.arguments) or None
        return rabbitmq.Exchange(
            self._name(exchange),
            name=exchange.name,
            vhost=self.vhost_when_ready,
            settings=rabbitmq.ExchangeSettingsArgs(
                type=exchange.type, durable=True, auto_delete=False, arguments=arguments
            ),
            opts=self._retained(needs, ignore_changes=["settings"]),
        )

    def queue(self, queue: Queue, needs: Needs = ()) -> pulumi.Resource:
        """A refresh reads back arguments that the broker added, and changed settings force a replacement."""
        arguments = dict(queue.arguments) or None
        return rabbitmq.Queue(
            self._name(queue),
            name=queue.name,
            vhost=self.vhost_when_ready,
            settings=rabbitmq.QueueSettingsArgs(durable=True, auto_delete=False, arguments=arguments),
            opts=self._retained(needs, ignore_changes=["settings"]),
        )

    def binding(self, binding: Binding, needs: Needs) -> pulumi.Resource:
        """Names are literal: one taken from an output has the binding deleted when its queue is replaced."""
        return rabbitmq.Binding(
            self._name(binding),
            vhost=self.args.vhost,
            source=binding.source,
            destination=binding.destination,
            destination_type="exchange" if binding.to_exchange else "queue",
            routing_key=binding.key,
            arguments=dict(binding.arguments) or None,
            opts=self._deletable(needs) if binding.is_route else self._retained(needs),
        )

    def policy(self, policy: Policy, needs: Needs, protect: bool) -> pulumi.Resource:
        opts = self._deletable(needs)
        if policy.name == names.DEFAULT_POLICY:
            # `destroy` runs no program. This policy always exists, so protecting it stops one at its preview.
            opts = opts.merge(pulumi.ResourceOptions(retain_on_delete=True, protect=protect))
        elif (
            names.is_default_policy(policy.name)
            or policy.name == names.NO_DELAY_POLICY
            or is_safeguard(policy)
        ):
            # The default delay outlives the stack, so what keeps the messages that it would drop must too.
            opts = self._retained(needs)
        return rabbitmq.Policy(
            self._name(policy),
            name=policy.name,
            vhost=self.args.vhost,
            policy=rabbitmq.PolicyPolicyArgs(
                pattern=policy.pattern,
                priority=policy.priority,
                apply_to=policy.apply_to,
                definition=dict(policy.definition),
            ),
            opts=opts,
        )

    def login(self, login: Login, password: str) -> pulumi.Resource:
        user = rabbitmq.User(
            self._name(login),
            name=login.name,
            password=pulumi.Output.secret(password),
            tags=[names.LOGIN_TAG],
            opts=self._deletable(),
        )
        return rabbitmq.Permissions(
            self._name(login),
            user=login.name,
            vhost=self.vhost_when_ready,
            permissions=rabbitmq.PermissionsPermissionsArgs(
                configure=NOTHING, write=NOTHING, read=login.read
            ),
            opts=self._deletable([user]),
        )

    def _name(self, value: Value) -> str:
        return self.args.prefix + state.resource_name(value, self.org)

    def _retained(self, needs: Needs = (), ignore_changes: list[str] | None = None) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(
            parent=self.parent,
            depends_on=[need for need in needs if need],
            retain_on_delete=True,
            ignore_changes=ignore_changes,
        )

    def _deletable(self, needs: Needs = ()) -> pulumi.ResourceOptions:
        hook = self.args.before_delete
        return pulumi.ResourceOptions(
            parent=self.parent,
            depends_on=[need for need in needs if need],
            retain_on_delete=False,
            hooks=pulumi.ResourceHookBinding(before_delete=[hook]) if hook else None,
        )
