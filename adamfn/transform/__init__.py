"""An optimizer as a value: its options, its plan, its state, and `init` and `update`."""
