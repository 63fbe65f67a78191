"""Everything that knows how a process ends or forks, or which server runs it."""

from forebay.process.threads import thread_scope
from forebay.waiting.threads import thread_scopes

thread_scopes.append(thread_scope)
