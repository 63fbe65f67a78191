import pytest

from page_views.models import DailyCount, PageView

pytestmark = pytest.mark.usefixtures("db", "forebay_inline")


def test_views_are_recorded_and_counted(client):
    client.get("/pages/about")
    client.get("/pages/about")
    assert (PageView.objects.count(), DailyCount.objects.get().count) == (2, 2)


def test_only_a_sign_up_that_commits_is_recorded(client):
    client.post("/signup/admin")
    client.post("/signup/ada")
    assert PageView.objects.get().member.name == "ada"
