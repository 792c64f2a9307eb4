"""Keeps credentials out of logs and errors."""

from __future__ import annotations

import os
import re
import traceback
from typing import Any, Mapping

_HIDDEN = "***"
_SENSITIVE = r"key|secret|token|passw|credential|sig|sas|auth|connection_string"
_PATTERNS = (
    re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)"),
    re.compile(rf"([?&][\w-]*(?:{_SENSITIVE})[\w-]*=)[^&\s'\"]+", re.IGNORECASE),
    re.compile(r"(\bBearer |\b(?:Signature|Credential)=)[^\s,'\"]+"),
)
_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_STORAGE_ACCOUNT_KEY")
_SIGN_IN_METHODS = ("google_default", "browser")
# Hiding anything shorter would garble ordinary words.
_SHORTEST_SECRET = 6

_secrets: set[str] = set()


def remember_secrets(options: Mapping[str, Any], sensitive: bool = False) -> None:
    """Makes `redact` hide the credentials among these storage options, wherever they turn up."""
    for name, value in options.items():
        secret = sensitive or bool(re.search(_SENSITIVE, str(name), re.IGNORECASE))
        if isinstance(value, Mapping):
            remember_secrets(value, secret)
        elif secret and isinstance(value, str) and value not in _SIGN_IN_METHODS:
            _secrets.update((value, repr(value)[1:-1]))


def redact(text: str) -> str:
    known = _secrets | {os.environ.get(name, "") for name in _VARIABLES}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<1>{_HIDDEN}", text)
    return text


def fit_to_show(error: BaseException) -> BaseException:
    """The error itself, or a redacted stand-in if its traceback would print a credential."""
    printed = "".join(traceback.format_exception(type(error), error, None))
    return error if redact(printed) == printed else OSError(redact(f"{type(error).__name__}: {error}"))
