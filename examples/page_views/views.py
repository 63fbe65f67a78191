from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from forebay.integrations.django import put_on_commit
from page_views.batchers import daily_counts, page_views
from page_views.models import Member, PageView


def page(request, name):
    page_views.put(PageView(path=request.path))
    daily_counts.put({"path": request.path, "count": 1})
    return HttpResponse(name, content_type="text/plain")


@transaction.atomic
def sign_up(request, name):
    member = Member.objects.create(name=name)
    put_on_commit(page_views, PageView(path=request.path, member=member))  # the key must exist by the write
    if name.startswith("admin"):
        transaction.set_rollback(True)  # no member, and so no view
        return HttpResponse("that name is reserved", status=409)
    return HttpResponse(status=201)


urlpatterns = [path("pages/<name>", page), path("signup/<name>", sign_up)]
