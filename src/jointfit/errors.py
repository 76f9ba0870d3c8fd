"""The error and the warning that jointfit raises, and the phrases they share."""

import difflib
from collections.abc import Iterable

INTERRUPTED = "sampling was interrupted"


class InputError(ValueError):
    """The model, the data or a setting cannot be used. The message gives the remedy."""


class ConvergenceWarning(UserWarning):
    """Numbers are being shown from a fit that did not converge."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    shown = [str(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def unknown(what: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest one and the valid ones."""
    choices = [str(choice) for choice in valid]
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name)[:100].casefold(), folded, 1, 0.65)
    hint = f" Did you mean '{folded[nearest[0]]}'?" if nearest else ""
    return InputError(
        f"Unknown {what}: '{str(name)[:200]}'.{hint} Valid: {listing(choices, 40) or 'none'}."
    )


def require_choice(what: str, name: object, valid: Iterable[str]) -> None:
    choices = list(valid)
    if name not in choices:
        raise unknown(what, name, choices)


def chosen(what: str, name: object, valid: Iterable[str]) -> str:
    """The valid name that this one is, in any letter case."""
    choices = {choice.casefold(): choice for choice in valid}
    if not isinstance(name, str) or name.casefold() not in choices:
        raise unknown(what, name, choices.values())
    return choices[name.casefold()]
