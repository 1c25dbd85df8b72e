"""What a program of your own imports. Any name that a later release adds elsewhere is internal.

Each name is imported when it is first used, since Pulumi's providers take a second or more to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from components.republisher import Republisher
    from components.topology import OrgArgs, OrgTopology, SharedArgs, SharedTopology
    from orgpipes.config.republisher import RepublisherSettings
    from orgpipes.config.stack import DatabaseSettings, Settings
    from orgpipes.errors import Refusal
    from orgpipes.proca import read as read_database
    from orgpipes.program import run
    from orgpipes.routes import Database, Org
    from orgpipes.topology.fleet import Fleet, fleet_for, password_of
    from orgpipes.topology.live import Live
    from orgpipes.topology.values import Login, Topology

_HOMES = {
    "Database": "orgpipes.routes",
    "DatabaseSettings": "orgpipes.config.stack",
    "Fleet": "orgpipes.topology.fleet",
    "Live": "orgpipes.topology.live",
    "Login": "orgpipes.topology.values",
    "Org": "orgpipes.routes",
    "OrgArgs": "components.topology",
    "OrgTopology": "components.topology",
    "Refusal": "orgpipes.errors",
    "Republisher": "components.republisher",
    "RepublisherSettings": "orgpipes.config.republisher",
    "Settings": "orgpipes.config.stack",
    "SharedArgs": "components.topology",
    "SharedTopology": "components.topology",
    "Topology": "orgpipes.topology.values",
    "fleet_for": "orgpipes.topology.fleet",
    "password_of": "orgpipes.topology.fleet",
    "read_database": "orgpipes.proca",
    "run": "orgpipes.program",
}
__all__ = [
    "Database",
    "DatabaseSettings",
    "Fleet",
    "Live",
    "Login",
    "Org",
    "OrgArgs",
    "OrgTopology",
    "Refusal",
    "Republisher",
    "RepublisherSettings",
    "Settings",
    "SharedArgs",
    "SharedTopology",
    "Topology",
    "fleet_for",
    "password_of",
    "read_database",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith("components."):
        from orgpipes.stack.user_program import share_folder_name

        share_folder_name("components")
    return getattr(import_module(_HOMES[name]), "read" if name == "read_database" else name)


def __dir__() -> list[str]:
    return __all__
