"""A pickled state of format 1 is rebuilt by `adamfn.core.state.make_state`."""

from adamfn.transform.state import make_state

__all__ = ["make_state"]
