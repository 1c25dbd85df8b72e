"""Google's Cloud Storage client, and its errors as messages that name the fix. Slow to import."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.api_core.exceptions import Forbidden, GoogleAPIError, NotFound, Unauthorized
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, RefreshError
from google.cloud.storage import Client  # type: ignore[import-untyped]
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse  # type: ignore[import-untyped]

from republisher_job.errors import CannotRunError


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
