"""One component for each org's objects, and one for the shared ones.

Pulumi may delete only what holds no message and that no waiting message needs: routes, the policies of
other delays, and logins. Everything else is retained from its first run.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pulumi
import pulumi_rabbitmq as rabbitmq

from orgpipes.broker.snapshot import NOTHING
from orgpipes.deploy import urns
from orgpipes.topology import names
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, Topology


@dataclass(frozen=True)
class SharedArgs:
    vhost: str
    topology: Topology
    protect: bool


class Shared(pulumi.ComponentResource):
    def __init__(self, name: str, args: SharedArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__(urns.SHARED, name, None, opts)
        self.vhost_name = args.vhost
        self.vhosts: list[pulumi.Resource] = [
            rabbitmq.VHost(
                urns.resource_name(vhost, None),
                name=vhost.name,
                opts=_kept(
                    self, ignore=("description", "defaultQueueType", "tracing", "maxConnections", "maxQueues")
                ),
            )
            for vhost in args.topology.vhosts
        ]
        self.queues = {
            queue.name: _queue(queue, args.vhost, _kept(self, self.vhosts)) for queue in args.topology.queues
        }
        policies = {policy.name: self._policy(policy, args) for policy in args.topology.policies}
        self.default_policy = policies[names.DEFAULT_POLICY]
        self.resources: list[pulumi.Resource] = [*self.vhosts, *self.queues.values(), *policies.values()]
        self.register_outputs({})

    def _policy(self, policy: Policy, args: SharedArgs) -> pulumi.Resource:
        # `destroy` runs no program. This policy always exists, so protecting it stops one at its preview.
        default = policy.name == names.DEFAULT_POLICY
        return rabbitmq.Policy(
            policy.name,
            name=policy.name,
            vhost=args.vhost,
            policy=rabbitmq.PolicyPolicyArgs(
                pattern=policy.pattern,
                priority=policy.priority,
                apply_to=policy.apply_to,
                definition=dict(policy.definition),
            ),
            opts=pulumi.ResourceOptions(
                parent=self,
                depends_on=self.vhosts,
                retain_on_delete=default,
                protect=default and args.protect,
            ),
        )


@dataclass(frozen=True)
class OrgArgs:
    id: int
    topology: Topology
    shared: Shared
    password: str | None = None


class Org(pulumi.ComponentResource):
    def __init__(self, name: str, args: OrgArgs, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__(urns.ORG, name, None, opts)
        topology, shared, vhost = args.topology, args.shared, args.shared.vhost_name
        exchanges = {
            value.name: _exchange(value, vhost, _kept(self, shared.vhosts)) for value in topology.exchanges
        }
        queues = {value.name: _queue(value, vhost, _kept(self, shared.vhosts)) for value in topology.queues}
        self.resources: list[pulumi.Resource] = [*exchanges.values(), *queues.values()]

        # A route waits for its queue's way back, which waits for the fail queue's way in and for the policy.
        fail, retry = names.fail(args.id), names.retry(args.id)
        loops: dict[str, pulumi.Resource] = {}
        for binding in sorted(topology.circuit, key=lambda binding: binding.destination != fail):
            before = (
                [loops.get(fail)]
                if binding.destination != fail
                else [exchanges.get(retry), shared.default_policy]
            )
            ends = [exchanges.get(binding.source), queues.get(binding.destination)]
            loops[binding.destination] = _binding(binding, vhost, _kept(self, [*ends, *before], ignore=()))
        self.resources += loops.values()
        for route in topology.routes:
            queue = loops.get(route.destination) or shared.queues.get(route.destination)
            needs = [
                exchanges.get(route.source),
                queue,
                None if route.destination in loops else loops.get(fail),
            ]
            options = pulumi.ResourceOptions(parent=self, depends_on=[need for need in needs if need])
            self.resources.append(_binding(route, vhost, options))
        self.resources += [self._login(login, args) for login in topology.logins]
        self.register_outputs({})

    def _login(self, login: Login, args: OrgArgs) -> pulumi.Resource:
        name = urns.resource_name(login, args.id)
        user = rabbitmq.User(
            name,
            name=login.name,
            password=pulumi.Output.secret(args.password or ""),
            tags=[names.LOGIN_TAG],
            opts=pulumi.ResourceOptions(parent=self),
        )
        return rabbitmq.Permissions(
            name,
            user=login.name,
            vhost=args.shared.vhost_name,
            permissions=rabbitmq.PermissionsPermissionsArgs(
                configure=NOTHING, write=NOTHING, read=login.read
            ),
            opts=pulumi.ResourceOptions(parent=self, depends_on=[user, *args.shared.vhosts]),
        )


def _kept(
    parent: pulumi.Resource,
    needs: Iterable[pulumi.Resource | None] = (),
    ignore: Iterable[str] = ("settings",),
) -> pulumi.ResourceOptions:
    """A refresh reads back arguments that the broker added, and any change of settings is a replacement."""
    return pulumi.ResourceOptions(
        parent=parent,
        depends_on=[need for need in needs if need],
        retain_on_delete=True,
        ignore_changes=list(ignore),
    )


def _exchange(exchange: Exchange, vhost: str, opts: pulumi.ResourceOptions) -> pulumi.Resource:
    settings = rabbitmq.ExchangeSettingsArgs(type=exchange.type, durable=True, auto_delete=False)
    return rabbitmq.Exchange(exchange.name, name=exchange.name, vhost=vhost, settings=settings, opts=opts)


def _queue(queue: Queue, vhost: str, opts: pulumi.ResourceOptions) -> pulumi.Resource:
    settings = rabbitmq.QueueSettingsArgs(
        durable=True, auto_delete=False, arguments=dict(queue.arguments) or None
    )
    return rabbitmq.Queue(queue.name, name=queue.name, vhost=vhost, settings=settings, opts=opts)


def _binding(binding: Binding, vhost: str, opts: pulumi.ResourceOptions) -> pulumi.Resource:
    """Names are literal: one taken from an output has the binding deleted when its queue is replaced."""
    return rabbitmq.Binding(
        binding.name,
        vhost=vhost,
        source=binding.source,
        destination=binding.destination,
        destination_type="queue",
        routing_key=binding.key,
        opts=opts,
    )
