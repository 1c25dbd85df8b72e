"""The last lines of a run, and its exit code."""

from republisher_job.errors import CannotRunError, RunFailedError
from republisher_job.log import log
from republisher_job.run.report import RunReport

ENDINGS = {
    "idle": "Nothing new arrived.",
    "end_of_files": "Reached the end of the files.",
    "spare_task": "Task 0 does this run alone.",
    "no_answer": "Pub/Sub did not answer the last pulls; work may remain, so run again.",
    "no_match": "No input matched the filters; work may remain, so check them.",
    "no_records": "The files hold no messages; check that the export finished.",
    "held_back": (
        "Inputs with an ordering key were left, which holds back later ones; work may remain. "
        "If the subscription has no message ordering, add --ignore-ordering."
    ),
    "inputs_left": "Some inputs were not replayed; work may remain, so read their log lines.",
    "max_inputs": "Reached the maximum number of inputs; work may remain.",
    "timeout": "Stopped before the task timeout; work may remain, so run again.",
    "signal": "Stopped by a signal; work may remain, so run again.",
    "malformed": "Stopped on malformed inputs; work may remain.",
    "wrong_schema": "Stopped before it sent a failed contact; work may remain, so add the flag above.",
    "error": "Stopped on an error; work may remain.",
}
_DONE = ("idle", "end_of_files", "spare_task")


def summarise(ending: str, error: Exception | None, report: RunReport, from_files: bool) -> int:
    """Log the summary, and return the exit code."""
    if isinstance(error, RunFailedError | CannotRunError):
        log("ERROR", "error", str(error))
    if report.highest_attempt:
        log(
            "WARNING",
            "attempts",
            f"Inputs left in the subscription have used up to {report.highest_attempt} delivery attempts, and"
            " each run adds one. At the subscription's limit they move to its dead-letter topic.",
            delivery_attempt=report.highest_attempt,
        )
    counts, routes = report.counts(), report.by_mode_and_topic()
    ending = true_ending(ending, counts, from_files)
    code = exit_code(ending, error, counts, from_files)
    warnings = [
        f"Warning: mode=bulk goes to the tx topic {route.topic}; choose with --where or --topic-name"
        " before you send, since a new topic sends again."
        for route in routes
        if route.mode == "bulk" and "tx" in route.topic.rpartition("/")[2].split(".")
    ]
    if report.has_wrong_schema:
        warnings.append(
            "Warning: a real run would stop; the lines that say `would be released` give the flag."
        )
    needs_a_look = ending not in _DONE or counts["malformed"] or counts["warned"] or warnings
    route_lines = [f"Mode {route.mode or '(none)'} to {route.topic}: {route.kept:,}." for route in routes]
    log(
        "ERROR" if code else "WARNING" if needs_a_look else "INFO",
        "summary",
        " ".join([report.describe(), *route_lines, *warnings, ENDINGS[ending]]),
        ended_by=ending,
        work_may_remain=ending not in _DONE,
        working_seconds=report.working_seconds(),
        **counts,
        by_mode_and_topic=routes,
    )
    if error and not isinstance(error, RunFailedError | CannotRunError):
        raise error  # a fault in this program, so show where
    return code


def true_ending(ending: str, counts: dict[str, int], from_files: bool) -> str:
    """Keep an ending that says "done" only if the counts agree."""
    if ending not in _DONE:
        return ending
    if counts["taken"] and counts["filtered"] == counts["taken"]:
        return "no_match"
    if counts["released"] or counts["still_malformed"] or (from_files and counts["malformed"]):
        return "inputs_left"
    return ending


def exit_code(ending: str, error: Exception | None, counts: dict[str, int], from_files: bool) -> int:
    if isinstance(error, CannotRunError):
        return 2
    read_nothing = ending in ("no_answer", "no_records") and not counts["taken"]
    return int(bool(error or counts["released"] or read_nothing or (from_files and counts["malformed"])))
