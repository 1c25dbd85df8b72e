"""Runs the `orgpipes` command in a process that has its imports done, which saves a second a call."""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        __name__,
        "orgpipes.cli.app",
        "orgpipes.deploy.run",
        "orgpipes.messages.prune",
        "orgpipes.report.topology",
        "orgpipes.watch.service",
    ]
)


def run_orgpipes(arguments, folder, env, config=None):
    """With `config`, the keys of the stack `dev`, the command starts no `pulumi` just to read those."""
    with TemporaryDirectory() as scratch:
        stdout, stderr = Path(scratch, "stdout"), Path(scratch, "stderr")
        process = CONTEXT.Process(
            target=become_orgpipes, args=(arguments, folder, dict(env), config, stdout, stderr)
        )
        process.start()
        try:
            process.join(600)
        finally:
            process.kill()
        command = ["orgpipes", *arguments]
        return subprocess.CompletedProcess(command, process.exitcode, stdout.read_text(), stderr.read_text())


def become_orgpipes(arguments, folder, env, config, stdout, stderr):
    from orgpipes.cli.app import main

    gc.freeze()  # or a collection would copy every page that it shares with the fork server
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if config is not None:
        _answer_for_pulumi(config)
    sys.argv = ["orgpipes", *arguments]
    main()


def _answer_for_pulumi(config):
    from orgpipes.stack.command import Engine

    keys = json.dumps({key: {"value": value} for key, value in config.items()})
    answers, ask = {("config", "--json", "--show-secrets"): keys, ("stack", "--show-name"): "dev"}, Engine.ask
    Engine.ask = lambda engine, *arguments: answers.get(arguments) or ask(engine, *arguments)
