"""The base of every group of options: one definition gives the flags, the help, the YAML and the checks."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from lit_ctg.errors import UserError, unknown
from lit_ctg.plugins import STORED

DTYPES = ("float32", "bfloat16", "float16", "float64")


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build from what a user typed, with a short error."""
        for name in values.keys() - cls.model_fields.keys():
            raise unknown("option", name, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            raise UserError(explain(error)) from None

    @classmethod
    def stored(cls, values: Any) -> Self:
        """Build from a file that may be a stranger's."""
        try:
            return cls.model_validate(values, context=STORED)
        except ValidationError as error:
            raise UserError(explain(error)) from None

    def replace(self, **values: Any) -> Self:
        return self.checked(**{**dict(self), **values})


def explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    if problem["type"] == "missing":
        return f"The option {problem['loc'][0]} is required."
    return f"Bad value {problem['input']!r:.80} for {problem['loc'][0]}. {reason}."
