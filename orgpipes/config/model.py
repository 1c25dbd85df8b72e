"""What every block of the stack config has in common."""

import json
from contextlib import suppress
from difflib import get_close_matches
from typing import get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator
from pydantic.alias_generators import to_camel


class Block(BaseModel):
    """Frozen, with camelCase keys. An unknown key is refused with the nearest known one."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                nearest = get_close_matches(str(key), known, n=1, cutoff=0)[0]
                raise ValueError(f"unknown key {key!r}; the nearest known one is {nearest!r}")
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _read_a_list_from_text(cls, given: object, info: ValidationInfo) -> object:
        """`pulumi config set --path KEY '[1, 2]'` stores the list as text."""
        if isinstance(given, str) and get_origin(cls.model_fields[info.field_name or ""].annotation) is tuple:
            with suppress(ValueError):
                return json.loads(given)
        return given
