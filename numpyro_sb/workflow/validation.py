"""Checks that several of the workflow's functions make on their arguments."""

from collections.abc import Sequence

_MAX_RESULT_SIZE = 2**29


def read_site_names(
    sites: str | Sequence[str] | None, available: Sequence[str], kind: str = ""
) -> list[str]:
    """The names that a `sites` argument selects; None selects all."""
    names = list(available if sites is None else [sites] if isinstance(sites, str) else sites)
    description = f"{kind} sites".strip()
    if unknown := [name for name in names if name not in available]:
        raise ValueError(
            f"sites={sites!r}: there are no {description} {unknown}; choose among "
            f"{list(available)}."
        )
    if not available:
        raise ValueError(f"The run has no {description}.")
    if not names:
        raise ValueError(f"`sites` is empty; choose among {list(available)}.")
    return list(dict.fromkeys(names))


def raise_if_too_large(description: str, size: int, advice: str) -> None:
    if size > _MAX_RESULT_SIZE:
        raise ValueError(
            f"{description} would hold {size:,} numbers; the limit is {_MAX_RESULT_SIZE:,}. "
            f"{advice}"
        )
