import pytest

from forebay.errors import Unavailable
from forebay.recognition import recognize

NOT_SENT = (Unavailable, False)
MAYBE_SENT = (Unavailable, True)


def raised_by(call, *arguments, **options):
    with pytest.raises(Exception) as caught:
        call(*arguments, **options)
    return caught.value


def kind_of(error):
    """The class that `error` is recognised as, with `maybe_written` if that is an `Unavailable`."""
    meaning = recognize(error)
    if isinstance(meaning, Unavailable):
        return type(meaning), meaning.maybe_written
    return meaning and type(meaning)
