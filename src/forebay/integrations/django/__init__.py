"""forebay for Django: a sink for a model, a put that waits for the commit, and a middleware."""

from forebay.integrations.django.commit import put_on_commit
from forebay.integrations.django.middleware import Backpressure
from forebay.sinks.sql.django.sink import DjangoModel

__all__ = ["Backpressure", "DjangoModel", "put_on_commit"]
