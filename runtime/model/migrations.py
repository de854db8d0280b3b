"""Migration of model cards from each released format to the current one."""

from collections.abc import Callable
from typing import Any

import msgspec

from ood_edge.runtime.model.card import FORMAT_VERSION, MAX_WHITE_LEVEL, ModelCard

_CardJson = dict[str, Any]


def decode_card(text: str, format_version: int) -> ModelCard:
    """Decode a card's JSON through each later format's migration. Its version stays as stored.

    Raises:
        ValueError, KeyError, TypeError: If `text` is not a card of `format_version`.
    """
    card = msgspec.json.decode(text, type=_CardJson)
    for version in range(format_version, FORMAT_VERSION):
        _MIGRATIONS[version](card)
    return msgspec.convert(card, ModelCard)


def _migrate_format_1(card: _CardJson) -> None:
    """Format 2 stores the white level of 16-bit files, which was always 65,535 in format 1."""
    card["resize"].setdefault("white", MAX_WHITE_LEVEL)


def _migrate_format_2(card: _CardJson) -> None:
    """Format 3 adds the published methods, one of which has its own resize filter."""
    card["resize"].setdefault("method", "area")
    card.setdefault("recipe", None)
    card.setdefault("training", None)


def _migrate_format_3(card: _CardJson) -> None:
    """Format 4 adds the inspection heads, and extrapolates no threshold for independent images."""
    card["threshold"].setdefault("extrapolated", card["threshold"]["needs"] is not None)


def _migrate_format_4(card: _CardJson) -> None:
    """Format 5 adds positions to the patch head, the motion head and the sensitivity report."""
    card.setdefault("motion", None)


_MIGRATIONS: dict[int, Callable[[_CardJson], None]] = {
    1: _migrate_format_1,
    2: _migrate_format_2,
    3: _migrate_format_3,
    4: _migrate_format_4,
}
