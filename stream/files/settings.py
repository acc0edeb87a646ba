"""Typed settings of the file readers."""

from typing import Literal

from pydantic import Field, field_validator

from onnstream.model.settings import Name, Settings

DateOrder = Literal["day-first", "month-first"]
Quotes = Literal["doubled", "backslash", "none"]


class FileSettings(Settings):
    columns: tuple[Name, ...] = Field((), description="The columns' names, in order. Only for files with no header.")
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark of numbers in CSV and TSV files. Worked out from each file if absent."
    )
    dates: DateOrder | None = Field(
        None, description="How to read a time such as 01/02/2024 in CSV and TSV files. Worked out from each if absent."
    )
    quotes: Quotes = Field(
        "doubled",
        description="How CSV and TSV files write a quote inside a quoted value: `doubled`, or after a `backslash` "
        "as Spark does. With `none`, no value is quoted and every quote is text.",
    )
    escapes: Literal["backslash", "none"] | None = Field(
        None,
        description="Whether `\\t` in a value is a tab, as databases write it. Worked out from each TSV if absent.",
    )
    encoding: Name = Field("utf-8", description="The text encoding of CSV and TSV files, such as cp1252 or utf-16.")

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f'"{name}" is not a known encoding. Try "utf-8", "cp1252" or "utf-16"') from None
        return name
