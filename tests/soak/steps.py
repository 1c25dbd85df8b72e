"""Turns a seed into a history: a vhost's set-up and a list of steps, each a method of `History`."""

import random
from dataclasses import dataclass
from itertools import chain, count

from tests.soak.flags import CHOICES

PULUMI_RUNS = 2  # for each 30 steps, beside the last deploy; they cost more than all the rest
POLICIES = (
    {"max-length": 2},
    {"max-length-bytes": 60},
    {"message-ttl": 400},
    {"delivery-limit": 2},
)
PATTERNS = (r"^cus\.N\.", r"^(cus|wrk)\.N\.", r"^(cus|wrk)\.", ".*")
MOVES = (
    "release",
    "release --parked",
    "release --unrouted",
    "park",
    "save",
    "save --parked",
)
WHOLE_DEPLOYS = ("deploy", "pulumi_up")
DEPLOYS = (*WHOLE_DEPLOYS, "interrupted_deploy", "racing_deploys")
WEIGHTS = {
    "set_flag": 7,
    "add_org": 2,
    "new_org_fails": 2,
    "delete_org": 1.5,
    "proca_redeclares": 2,
    "proca_unbinds": 1.5,
    "deploy": 1,
    "pulumi_up": 1.5,
    "interrupted_deploy": 1.5,
    "racing_deploys": 1.5,
    "start_watcher": 2.5,
    "start_old_watcher": 3,
    "kill_watcher": 1,
    "set_consumers": 4,
    "consumer_requeues": 1.5,
    "consumer_crashes": 1.5,
    "set_policy": 4,
    "clear_policies": 1.5,
    "move": 4,
    "interrupted_move": 3,
    "restore_file": 2,
    "prune": 2,
    "cut_connections": 1.5,
    "take_backup": 1,
    "import_backup": 1,
    "rebuild_from_backup": 0.7,
}


class Step:
    def __init__(self, name, **arguments):
        self.name, self.arguments = name, arguments

    def __repr__(self):
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments.items())})"


@dataclass(frozen=True)
class Script:
    seed: int
    queue_type: str
    retry_limit: int
    steps: list[Step]
    last_deploy: str = "deploy"


def script_for(seed, length):
    chance = random.Random(seed)
    queue_type = "quorum" if seed % 2 else "classic"
    retry_limit = chance.choice((0, 2)) if queue_type == "classic" else 0
    writer = _Writer(chance, pulumi_runs=PULUMI_RUNS * max(1, length // 30))
    steps = [writer.step("add_org") for _ in range(3)]
    steps.append(writer.step(chance.choice((*WHOLE_DEPLOYS, "start_watcher", "start_watcher"))))
    steps.append(writer.step("take_backup"))
    while len(steps) < length:
        names = [name for name in WEIGHTS if writer.is_possible(name)]
        steps += writer.steps(*chance.choices(names, [WEIGHTS[name] for name in names]))
    return Script(seed, queue_type, retry_limit, steps[:length], chance.choice(WHOLE_DEPLOYS))


class _Writer:
    """Knows enough of the history so far to choose steps that can be taken."""

    def __init__(self, chance, pulumi_runs):
        self.chance, self.pulumi_runs = chance, pulumi_runs
        self.orgs, self.deleted = {}, []
        self.watchers = 0
        self.has_policies = self.has_saved = self.has_deployed = False

    def is_possible(self, name):
        if name in DEPLOYS:
            return self.pulumi_runs > 0
        conditions = {
            "add_org": len(self.orgs) < 4,
            "new_org_fails": len(self.orgs) < 5,
            "delete_org": len(self.orgs) > 2,
            "start_watcher": self.watchers < 2,
            "start_old_watcher": self.watchers < 2 and self.has_deployed,
            "kill_watcher": self.watchers > 0,
            "clear_policies": self.has_policies,
            "restore_file": self.has_saved,
        }
        return conditions.get(name, True)

    def steps(self, name):
        """The step, after those without which it would seldom have anything to do."""
        if name in ("deploy", "interrupted_deploy"):
            return [self.step("set_flag"), self.step(name)]
        if name == "pulumi_up":  # with a route that Proca has bound, and that the state does not list
            on = self.step("set_flag")
            org, flag = on.arguments["org"], list(on.arguments)[1]
            self.orgs[org][flag] = off = CHOICES[flag][0]
            proca_binds = Step("proca_redeclares", org=org)
            return [on, proca_binds, Step("set_flag", org=org, **{flag: off}), self.step(name)]
        if name == "new_org_fails":
            return self._new_org_fails()
        step = self.step(name)
        org = step.arguments.get("org")
        if "--parked" in step.arguments.get("command", ""):
            return [Step("move", org=org, command="park"), step]
        if name == "prune" and org in self.orgs:
            is_on = [flag for flag, value in self.orgs[org].items() if value]
            flag = self.chance.choice(is_on or list(CHOICES))
            self.orgs[org][flag] = off = CHOICES[flag][0]
            return [Step("set_flag", org=org, **{flag: off}), Step("proca_redeclares", org=org), step]
        return [step]

    def step(self, name):
        self.pulumi_runs -= name in DEPLOYS
        self.has_deployed |= name in WHOLE_DEPLOYS
        self.watchers += {"start_watcher": 1, "start_old_watcher": 1, "kill_watcher": -1}.get(name, 0)
        step = Step(name, **self._arguments(name))
        self.has_saved |= step.arguments.get("command", "").startswith("save") or name == "prune"
        if name in ("set_policy", "clear_policies"):
            self.has_policies = name == "set_policy"
        return step

    def _arguments(self, name):
        choice = self.chance.choice
        if name == "add_org":
            return self._new_org()
        org, any_org = choice(list(self.orgs)), choice([*self.orgs, *self.deleted])
        match name:
            case "set_flag" | "racing_deploys":
                return self._flag_change(org)
            case "delete_org":
                del self.orgs[org]
                self.deleted.append(org)
                return {"org": org}
            case "proca_redeclares" | "proca_unbinds" | "consumer_requeues" | "consumer_crashes":
                return {"org": org}
            case "set_consumers":
                return {"org": org, "behaviour": choice(("ack", "reject half", "reject all", "down"))}
            case "set_policy":
                pattern, priority = choice(PATTERNS).replace("N", str(org)), choice((0, 5, 50))
                return {"pattern": pattern, "definition": choice(POLICIES), "priority": priority}
            case "move":
                return {"org": any_org, "command": choice(MOVES)}
            case "interrupted_move":
                return {"org": org, "command": choice(MOVES), **self._interruption(10, 3_000)}
            case "interrupted_deploy":
                return self._interruption(1_000, 12_000)
            case "prune":
                return {"org": any_org}
        return {}

    def _new_org_fails(self):
        """Proca alone declares an org, and its messages fail in every way straight after."""
        new = Step("add_org", **self._new_org() | {"by_proca": True})
        org, self.has_policies = new.arguments["org"], True
        limit = Step(
            "set_policy", pattern=rf"^cus\.{org}\.", definition=self.chance.choice(POLICIES), priority=5
        )
        return [new, limit, Step("consumer_requeues", org=org), Step("fail_some", org=org)]

    def _new_org(self):
        # 1, 11 and 111 would trip a pattern that is not anchored.
        org = next(id for id in chain((1, 11, 111), count(2)) if id not in (*self.orgs, *self.deleted))
        flags = {flag: self.chance.choice(CHOICES[flag][1:]) for flag in self.chance.sample(list(CHOICES), 2)}
        self.orgs[org] = flags = flags | {"custom_action_deliver": True}
        return {"org": org, "by_proca": self.chance.random() < 0.4, **flags}

    def _flag_change(self, org):
        flags = self.orgs[org]
        is_on = [flag for flag, value in flags.items() if value]
        flag = self.chance.choice([*CHOICES, *is_on])
        now = flags.get(flag, CHOICES[flag][0])
        flags[flag] = self.chance.choice([value for value in CHOICES[flag] if value != now])
        return {"org": org, flag: flags[flag]}

    def _interruption(self, fewest_bytes, most_bytes):
        after_bytes = int(fewest_bytes * (most_bytes / fewest_bytes) ** self.chance.random())
        return {"how": self.chance.choice(("kill", "cut")), "after_bytes": after_bytes}
