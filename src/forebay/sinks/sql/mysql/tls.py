"""TLS for MySQL: when the URL asks for it, the server's certificate and host name are verified.

Given `ssl_ca` alone, PyMySQL would encrypt and verify nothing. So it is handed a finished context.
"""

from __future__ import annotations

import ssl
from typing import Any


def tls_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` for PyMySQL, with a context in place of the URL's `ssl_*` parameters."""
    asked = {name: value for name, value in settings.items() if name.startswith("ssl_")}
    if asked.pop("ssl_disabled", False) or not any(asked.values()):
        return settings
    context = ssl.create_default_context(cafile=asked.get("ssl_ca"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself fail it
    verifies = asked.get("ssl_verify_cert", True) or asked.get("ssl_verify_identity", False)
    context.check_hostname = verifies and asked.get("ssl_verify_identity", True)
    context.verify_mode = ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE
    if "ssl_cert" in asked:
        context.load_cert_chain(asked["ssl_cert"], asked.get("ssl_key"), asked.get("ssl_key_password"))
    return {name: value for name, value in settings.items() if name not in asked} | {"ssl": context}
