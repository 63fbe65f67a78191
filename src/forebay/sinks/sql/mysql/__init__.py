"""The MySQL and MariaDB sink."""

from forebay.sinks.sql.mysql.sink import MySQL

__all__ = ["MySQL"]
