"""`orgpipes demo`: the product, start to finish, on throwaway servers."""


def demo() -> None:
    """Deploy a few orgs to local servers, retry a message, flip a flag, replay, and clean up."""
    from orgpipes.sandbox import demo as tour
    from orgpipes.sandbox.processes import exit_on_signals

    exit_on_signals()
    tour.run()
