"""Imports the libraries of the extra `tracefold[data]`."""

from importlib import import_module
from typing import Any

from tracefold.errors import TracefoldError


def data_library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        cause = f"this data needs the package {error.name}, which comes with the extra `tracefold[data]`"
        hint = "Run `pip install duckdb tokenizers pillow`, or `pip install '.[data]'` in tracefold's source folder."
        raise TracefoldError(cause, hint=hint) from error
