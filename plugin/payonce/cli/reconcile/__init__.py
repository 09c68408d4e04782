"""`payonce reconcile`. Every action writes the ledger first, then updates the budget store."""


class ReconcileError(Exception):
    """The command cannot continue. The message gives the cause and the fix."""


def raise_for_errors(errors: list[str], heading: str) -> None:
    """Raise ReconcileError with the first 20 of `errors`, unless the list is empty."""
    lines = errors[:20]
    if len(errors) > len(lines):
        lines.append(f"and {len(errors) - len(lines):,} more")
    if lines:
        raise ReconcileError("\n  ".join([heading, *lines]))
