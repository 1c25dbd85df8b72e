"""The republisher's Google Cloud resources."""

from components.republisher.component import Republisher
from orgpipes.config.republisher import RepublisherSettings

__all__ = ["Republisher", "RepublisherSettings"]
