"""The republisher's Google Cloud resources."""

from components.republisher.component import Republisher

__all__ = ["Republisher"]
