"""Cloud Storage: the client, its errors with their fixes, and what a gs:// name holds. Slow to import."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from google.api_core.exceptions import Forbidden, GoogleAPIError, NotFound, Unauthorized
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, RefreshError
from google.cloud.storage import Client  # type: ignore[import-untyped]
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse  # type: ignore[import-untyped]

from republisher_job.errors import CannotRunError

CHUNK_BYTES = 8 * 1024 * 1024


def client() -> Any:
    """Make a client, on STORAGE_EMULATOR_HOST if that is set. Call it inside `explained`."""
    return Client(project=None)  # reading and writing objects needs no project


def split_url(url: str) -> tuple[str, str]:
    """Split gs://BUCKET/PATH into the bucket and the path, which may be empty."""
    if not (parts := re.fullmatch(r"gs://([a-z0-9][a-z0-9._-]+[a-z0-9])(?:/(.*))?", url)):
        raise CannotRunError(f"{url} does not name a bucket. Write gs://BUCKET/PATH.")
    return parts[1], parts[2] or ""


@contextmanager
def explained(url: str, role: str = "roles/storage.objectViewer") -> Iterator[None]:
    """Turn the client's errors into CannotRunError. `role` is what the calls inside need on the bucket."""
    try:
        yield
    except (DefaultCredentialsError, RefreshError, Unauthorized):
        raise CannotRunError(
            f"No valid Google credentials for {url}. Run: gcloud auth application-default login"
        ) from None
    except NotFound:
        raise CannotRunError(f"{url} does not exist. Check the bucket's name and the path.") from None
    except Forbidden as error:
        raise CannotRunError(_explain_refusal(url, role, error)) from None
    except (GoogleAPIError, GoogleAuthError, DataCorruption, InvalidResponse, OSError) as error:
        raise CannotRunError(
            f"Cloud Storage failed on {url}: {error}. Run again once that is resolved."
        ) from None


def _explain_refusal(url: str, role: str, error: Forbidden) -> str:
    """Explain a 403. Storage also gives one for billing, a retention policy or a service perimeter."""
    response: Any = error.response
    try:
        details = response.json()["error"]
        said, reason = details["message"], details.get("errors", [{}])[0].get("reason", "")
    except (AttributeError, LookupError, TypeError, ValueError):  # a download's error is plain text
        said, reason = getattr(response, "text", "").strip(), ""
    if reason in ("", "forbidden") and (not said or re.search(r"does not have storage\.|Permission '", said)):
        advice = f"No permission on {url}. Grant this account {role} on the bucket."
    else:
        advice = f"Cloud Storage refused access to {url}. Run again once that is resolved."
    return f"{advice} Google said: {said[:1000]}" if said else advice


class _Download(io.RawIOBase):
    """An object's bytes. A failure to fetch them is explained, so that no reader takes it for damage."""

    def __init__(self, url: str, blob: Any) -> None:
        self._url, self._size = url, blob.size
        # Raw, because Storage ignores the range when it unpacks a gzip object for the client.
        self._reader = blob.open("rb", chunk_size=CHUNK_BYTES, raw_download=True)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._size - self._reader.tell()  # each read past the end would cost a request
        with explained(self._url):
            return int(self._reader.readinto(memoryview(buffer)[:left]))


def open_objects(url: str) -> Iterator[tuple[str, io.BufferedIOBase]]:
    """Open one object, all in a folder, or all that match a name with `*`, in the order of their names."""
    bucket, path = split_url(url)
    with explained(url):
        blobs = _find_objects(client().bucket(bucket), path)
    if not blobs:
        raise CannotRunError(
            f"There is no object or folder {url}. For all names that start like this, end it with *."
            if "*" not in path
            else f"No object matches {url}."
        )
    for blob in blobs:
        name = f"gs://{bucket}/{blob.name}"
        with io.BufferedReader(_Download(name, blob)) as stream:
            yield name, stream


def _find_objects(bucket: Any, path: str) -> list[Any]:
    if "*" in path:
        prefix = path.partition("*")[0]
        pattern = path.replace("[", "[[]").replace("?", "[?]")  # only * is special
    elif path and not path.endswith("/") and (blob := bucket.get_blob(path)):
        return [blob]
    else:
        # The slash keeps day1 from also taking day10.
        prefix = f"{path.removesuffix('/')}/" if path else ""
        pattern = "*"
    folder = prefix[: prefix.rfind("/") + 1]
    return [
        blob
        for blob in sorted(bucket.list_blobs(prefix=prefix), key=lambda blob: blob.name)
        if fnmatchcase(blob.name, pattern) and _is_visible_file(blob.name.removeprefix(folder))
    ]


def _is_visible_file(path: str) -> bool:
    """The console keeps a folder as an empty object whose name ends with a slash."""
    parts = path.split("/")
    return bool(parts[-1]) and not any(part.startswith(".") for part in parts)
