"""A user's tests of the Django example. `test_fixture.py` runs them, and knows which must fail."""

import threading
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.test import TestCase
from page_views.batchers import page_views
from page_views.models import Member, PageView

from forebay import AsyncBatcher, Batcher
from forebay.integrations.django import DjangoModel, put_on_commit
from forebay.testing import InlineBatchers

async_views = AsyncBatcher(DjangoModel(PageView))
by_function = Batcher(PageView.objects.bulk_create)
by_function.start()
seen = []
notices = Batcher(seen.extend)


@pytest.mark.parametrize("again", range(2))
def test_every_kind_of_caller_writes_in_the_transaction_and_no_row_leaks(forebay_inline, db, again):
    async def view():
        page_views.put({"path": "plain put in a coroutine"})
        await async_views.put({"path": "awaited"})

    assert PageView.objects.count() == 0
    by_function.put(PageView(path="function"))
    async_to_sync(view)()
    thread = threading.Thread(target=page_views.put, args=[{"path": "thread"}])
    thread.start()
    thread.join()
    assert PageView.objects.count() == 4


def test_put_on_commit_waits_for_the_outermost_block(db, forebay_inline, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True):
        put_on_commit(notices, "at once")
        with suppress(KeyError), transaction.atomic():
            put_on_commit(notices, "rolled back")
            raise KeyError
        with transaction.atomic():
            with transaction.atomic():
                put_on_commit(notices, "committed")
            assert seen == ["at once"]
        assert seen == ["at once", "committed"]
        with transaction.atomic(savepoint=False):
            put_on_commit(page_views, {"path": "no savepoint"})
        assert PageView.objects.count() == 1
    assert (len(seen), PageView.objects.count()) == (2, 1)


def test_real_commits(transactional_db, forebay_inline):
    with transaction.atomic():
        put_on_commit(page_views, {"path": "/"})
        assert PageView.objects.count() == 0
    assert PageView.objects.count() == 1


def test_fails_on_a_dead_letter(db, forebay_inline):
    page_views.put({"path": "/", "member_id": 404})


def test_an_expected_dead_letter_leaves_the_transaction_usable(db, forebay_inline):
    forebay_inline.expect_dead_letters(1)
    page_views.put_many([{"path": None}, {"path": "/"}])
    assert (forebay_inline.dead_letters[0].item["path"], PageView.objects.count()) == (None, 1)


def test_fails_without_the_expected_dead_letter(forebay_inline):
    forebay_inline.expect_dead_letters()


class WithoutTheFixture(TestCase):
    def setUp(self):
        self.enterContext(InlineBatchers())

    def test_a_sign_up(self):
        self.client.post("/signup/ada")
        assert PageView.objects.get().member == Member.objects.get()

    async def test_an_async_client(self):
        await self.async_client.get("/pages/about")
        await async_views.put({"path": "/"})
        assert await PageView.objects.acount() == 2
