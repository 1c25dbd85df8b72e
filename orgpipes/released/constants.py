"""Released constants that today's code has no use for."""

from orgpipes.sandbox.demo_republisher import RESULTS

DEMO_BODIES = (RESULTS, "not JSON")
