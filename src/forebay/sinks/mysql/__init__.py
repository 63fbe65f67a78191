"""The MySQL and MariaDB sink."""

from forebay.sinks.mysql.sink import MySQL

__all__ = ["MySQL"]
