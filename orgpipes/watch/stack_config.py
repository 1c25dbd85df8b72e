"""Keeps the stack config up to date. It comes from the stack's files, or from Pulumi where it must."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from orgpipes.engine.command import Engine
from orgpipes.errors import Refusal
from orgpipes.settings.stack import Config, parse
from orgpipes.watch.log import log
from orgpipes.watch.sources import Source
from orgpipes.watch.stack_files import NeedsPulumiError, StackKeys, keys_in, read_files

RETRY_SECONDS = 10  # `pulumi config` takes too long to run at every poll
SETTLE_SECONDS = 0.2  # a file that is being written looks like one with fewer keys

# Stands in for a clientSecret that cannot be decrypted. The watcher never sets a password.
UNKNOWN_CLIENT_SECRET = "the watcher does not know this stack's client secret"


class StackConfig:
    def __init__(self, stack: str | None, check: Callable[[Config], None]) -> None:
        """`check` raises Refusal for a config that this run cannot use."""
        self._check = check
        # The name is fixed now, so that a later `pulumi stack select` in this folder changes nothing.
        self.engine = Engine(stack or os.environ.get("PULUMI_STACK") or _selected_stack())
        self._files = read_files(self.engine.name())
        self._retry_at = 0.0
        self.allow_new_stack = ""  # kept out of `config`, since it counts for the first look only
        self.config = self._load()
        self.source = Source("config", "The stack config", last_success=time.time())

    def refresh(self) -> None:
        """Bring `config` up to date. While that fails, the last good one stays."""
        files = read_files(self.engine.name())
        if files != self._files:
            time.sleep(SETTLE_SECONDS)
            if files == read_files(self.engine.name()):
                self._files = files
                self._reload()
        elif self.source.is_up:
            self.source.succeeded()
        elif time.monotonic() >= self._retry_at:
            self._reload()

    def _reload(self) -> None:
        self._retry_at = time.monotonic() + RETRY_SECONDS
        with self.source.outage_logged():
            config = self._load()
            if config != self.config:
                self.config = config
                log("The stack config has changed.")
            self.source.succeeded()

    def _load(self) -> Config:
        try:
            config = self._config_of(keys_in(self._files, self.engine.name()))
        except NeedsPulumiError as reason:
            try:
                config = self.engine.config()
            except Refusal as refusal:
                raise Refusal(f"{refusal} (Pulumi was asked for the config because {reason}.)") from None
        self._check(config)
        self.allow_new_stack = config.allow_new_stack
        # That override is for one run, and only a deploy gives the new owner a new password.
        return replace(config, allow_new_owner=frozenset(), allow_new_stack="")

    def _config_of(self, keys: StackKeys) -> Config:
        client_secret, republisher = f"{keys.project}:clientSecret", f"{keys.project}:republisher"
        for key in sorted(keys.encrypted - {client_secret, republisher}):
            if key.startswith((f"{keys.project}:", "rabbitmq:")):
                raise NeedsPulumiError(f"{key} is encrypted; a variable in its place needs no Pulumi")
        plain = keys.plain
        if client_secret in keys.encrypted:
            with suppress(Refusal):  # the secret only serves to check the clients' passwords
                return self.engine.config()
            log("Pulumi cannot decrypt clientSecret here, so the clients' passwords are not checked.")
            plain = plain | {client_secret: UNKNOWN_CLIENT_SECRET}
        return parse(keys.project, plain, os.environ, self.engine.name())


def _selected_stack() -> str:
    try:
        return Engine().ask("stack", "--show-name").strip()
    except Refusal as refusal:
        raise Refusal(
            f"{refusal} (Pulumi was asked for the stack. --stack or PULUMI_STACK names one.)"
        ) from None
