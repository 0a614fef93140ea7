"""Showing users' and models' text in a terminal."""

import logging
import re


def printable(text: str) -> str:
    """Control characters are spelled out, so that a text cannot send the terminal commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
