"""Sizes past which a model is refused before anything large is allocated."""

MAX_PARAMETERS = 5_000
MAX_CATEGORIES = 500  # of an ordinal or multinomial response
MAX_DESIGN_CELLS = 1_500_000_000  # 12 GB


def check_parameters(count: int, cause: str, remedy: str) -> None:
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"{cause} would need {count:,} parameters; the limit is {MAX_PARAMETERS:,}. {remedy}"
        )


def check_columns(count: int, term: str) -> None:
    check_parameters(
        count,
        f"The term {term!r}",
        "If it labels clusters, give it a random effect, as in (1 | id); if it is a number, do "
        "not make it categorical.",
    )


def check_items(count: int, column: str) -> None:
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"item={column!r} has {count:,} values; the limit is {MAX_PARAMETERS:,}. It should say "
            "which response a row holds, not which cluster."
        )
