"""Every use of Pulumi's private API, each with its reason. A new SDK can break nothing else unannounced."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pulumi.runtime.config import CONFIG, get_config_env, get_config_secret_keys_env, is_config_secret

# The sandbox's offline plugins speak the provider protocol. The SDK's public provider classes cannot
# answer every call that the official plugins do.
from pulumi.runtime.proto import plugin_pb2, provider_pb2, resource_pb2
from pulumi.runtime.settings import monitor_supports_feature

__all__ = [
    "all_config",
    "encrypted_keys",
    "engine_has_hooks",
    "no_stack_traces",
    "plugin_pb2",
    "provider_pb2",
]


def all_config() -> dict[str, str]:
    """Return every config key. `pulumi.Config` only looks up known ones, so a misspelled key would pass."""
    return get_config_env() | CONFIG.get()


def encrypted_keys() -> set[str]:
    """Return the keys that were set with --secret. `pulumi.Config` gives their values like any other's."""
    return {*get_config_secret_keys_env(), *filter(is_config_secret, all_config())}


def engine_has_hooks() -> bool:
    """Tell whether the engine runs resource hooks. On one that does not, declaring a hook fails the run."""
    return monitor_supports_feature(resource_pb2.RESOURCE_MONITOR_FEATURE_RESOURCE_HOOKS)


@contextmanager
def no_stack_traces() -> Iterator[None]:
    """Keep the SDK from storing the call stack with each resource, which more than doubles the state."""
    sys.tracebacklimit = 1
    try:
        yield
    finally:
        del sys.tracebacklimit
