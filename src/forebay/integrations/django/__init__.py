"""forebay for Django: two sinks, a put that waits for the commit, and a middleware."""

from forebay.integrations.django.commit import put_on_commit
from forebay.integrations.django.middleware import Backpressure
from forebay.sinks.sql.django.sink import DjangoModel
from forebay.sinks.sql.django.transaction import DjangoTransaction

__all__ = ["Backpressure", "DjangoModel", "DjangoTransaction", "put_on_commit"]
