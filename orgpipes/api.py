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
    "components.republisher": ["Republisher"],
    "components.topology": ["OrgArgs", "OrgTopology", "SharedArgs", "SharedTopology"],
    "orgpipes.config.republisher": ["RepublisherSettings"],
    "orgpipes.config.stack": ["DatabaseSettings", "Settings"],
    "orgpipes.errors": ["Refusal"],
    "orgpipes.proca": ["read_database"],
    "orgpipes.program": ["run"],
    "orgpipes.routes": ["Database", "Org"],
    "orgpipes.topology.fleet": ["Fleet", "fleet_for", "password_of"],
    "orgpipes.topology.live": ["Live"],
    "orgpipes.topology.values": ["Login", "Topology"],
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
    home = next((module for module, names in _HOMES.items() if name in names), None)
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if home.startswith("components."):
        from orgpipes.stack.user_program import share_folder_name

        share_folder_name("components")
    return getattr(import_module(home), "read" if name == "read_database" else name)


def __dir__() -> list[str]:
    return __all__
