"""Removal of credentials from the values that are logged."""

import re
from collections.abc import Mapping
from typing import Any

_REDACTED = "(hidden)"
# Terraform shares the TF_ prefix, and keeps credentials under it.
_SECRET_VARIABLE = re.compile(
    r"^TF_(VAR_|CLI_ARGS)|TOKEN|SECRET|PASS(WORD|WD)|CREDENTIAL|AUTH|KEY", re.IGNORECASE
)
# Matched against a name in snake case. Names such as max_tokens, eos_token and key_dim are harmless.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie"
    r"|(api|access|private|account|license|signing|encryption|subscription|ssh|wandb)_?key"
    r"|(^|_)(auth|pwd|pass|sig|signature)$|^key$"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!cls_)(?<!sep_)(?<!mask_)(?<!per_)token$"
)
_URL_USER_INFO = re.compile(r"(?<=://)[^\s/\"]+(?=@)|(?<=://)[^\s/:\"]*:(?!\d+/)[^\s@\"]+(?=@)")
# name=value, name: value and "name": "value", as in a query string, a command line, JSON or a repr.
_ASSIGNMENT_NAME = re.compile(r"(?<![\w-])([\w-]+)[\"']?\s*[=:]\s*")
_ASSIGNED_VALUE = re.compile(r"\"(?:[^\"\\]|\\.)*\"|'[^']*'|(?:(?:Bearer|Basic) )?[^\s&,;\"')}]+")


def redact_environment_variable(name: str, value: str) -> str:
    return _REDACTED if _SECRET_VARIABLE.search(name) else _redact_text(value)


def redact_value(name: Any, value: Any) -> Any:
    """Hide `value` if `name` is that of a secret, and otherwise the secrets inside it."""
    if value is None or isinstance(value, bool):
        return value
    if _is_secret_name(str(name)):
        return _REDACTED
    if isinstance(value, int | float) or hasattr(value, "dtype"):
        return value
    if isinstance(value, Mapping):
        return {key: redact_value(key, item) for key, item in value.items()}
    return _redact_text(str(value))


def _is_secret_name(name: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(snake_case))


def _redact_text(text: str) -> str:
    text = _URL_USER_INFO.sub(_REDACTED, text)
    parts, end = [], 0
    for name in _ASSIGNMENT_NAME.finditer(text):
        if (
            name.start() >= end
            and _is_secret_name(name[1])
            and (value := _ASSIGNED_VALUE.match(text, name.end()))
        ):
            quote = value[0][0] if value[0][0] in "\"'" else ""
            parts += [text[end : value.start()], quote, _REDACTED, quote]
            end = value.end()
    return "".join([*parts, text[end:]])
