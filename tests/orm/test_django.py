"""What only Django has: `put_on_commit`, its middleware, and its kinds of field and connection."""

import asyncio
import sys
import types
from contextlib import closing, suppress
from datetime import UTC, date, datetime

import pytest

from forebay import AsyncBatcher, Batcher, Closed, Full, PutTimeout, Unavailable
from forebay.testing import InlineBatchers, ManualBatcher, RecordingSink
from tests import needs
from tests.orm.support import DJANGO, numbered, on
from tests.servers.process import wait_until
from tests.servers.relay import Relay

needs.module("django")

from django.db import connections, models, transaction  # noqa: E402
from django.http import HttpResponse  # noqa: E402
from django.test import AsyncClient, Client, override_settings  # noqa: E402
from django.urls import path  # noqa: E402

from forebay.integrations.django import Backpressure, DjangoModel, put_on_commit  # noqa: E402

sqlite = on("django-sqlite")


@sqlite
def test_put_on_commit_puts_only_what_is_committed_as_it_was(orm):
    with ManualBatcher(orm.sink()) as batcher:
        put_on_commit(batcher, {"n": 0})
        with suppress(KeyError), transaction.atomic():
            put_on_commit(batcher, {"n": -1})
            raise KeyError
        with transaction.atomic():
            event = orm.Event(n=1, owner=orm.Owner.objects.create())
            put_on_commit(batcher, event)
            event.n = -2
            with suppress(KeyError), transaction.atomic():
                put_on_commit(batcher, event)
                raise KeyError
            with pytest.raises(ValueError, match="not saved"):
                put_on_commit(batcher, {"owner": orm.Owner()})
            assert batcher.stats().accepted == 1
    assert orm.rows("n", "owner") == [(0, None), (1, 1)]


@sqlite
def test_put_on_commit_takes_an_async_batcher_and_applies_a_snapshot_once(orm):
    sink = RecordingSink()
    batcher = AsyncBatcher(sink, snapshot=repr)
    with transaction.atomic():
        put_on_commit(batcher, item := [1])
        item.append(2)
    asyncio.run(batcher.close())
    assert sink.items == ["[1]"]
    with pytest.raises(TypeError, match=r"put_on_commit\(batcher, item\)"):
        put_on_commit(item, batcher)


class Patient(Backpressure):
    retry_after = 2.5


def raising_middleware(get_response):
    def middleware(request):
        raise Full

    return middleware


def ask(view, *middleware, client=Client):
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", view)]
    names = [f"{__name__}.{each.__name__}" for each in (Patient, *middleware)]
    with override_settings(ROOT_URLCONF=urls, MIDDLEWARE=names):
        response = client(raise_request_exception=False).get("/")
        return asyncio.run(response) if client is AsyncClient else response


@sqlite
@pytest.mark.parametrize("client", [Client, AsyncClient])
@pytest.mark.parametrize(
    ("error", "status"), [(PutTimeout("secret"), 429), (Closed(), 503), (KeyError(), 500)]
)
def test_only_refusals_become_429_or_503(orm, client, error, status):
    def view(request):
        raise error

    response = ask(view, client=client)
    assert (response.status_code, response.get("Retry-After")) == (status, None if status == 500 else "3")
    assert b"secret" not in response.content


@sqlite
def test_a_refusal_in_another_middleware_is_answered_too(orm):
    assert ask(lambda request: HttpResponse(), raising_middleware).status_code == 429


@sqlite
def test_a_request_that_has_committed_is_not_asked_to_try_again(orm):
    @transaction.atomic
    def view(request):
        put_on_commit(batcher, orm.Owner.objects.create().pk)

    batcher = Batcher(RecordingSink())
    batcher.close()
    assert (ask(view).status_code, orm.Owner.objects.count()) == (500, 1)


@sqlite
def test_a_time_with_no_zone_is_in_djangos_and_a_decimal_must_be_readable(orm, recwarn):
    letters = orm.send([{"at": datetime(2026, 1, 1, 7)}, {"price": 1000}])
    assert orm.column("at") == [datetime(2026, 1, 1, 12, tzinfo=UTC)]
    assert (len(letters), len(recwarn)) == (1, 0)


@sqlite
def test_custom_fields_expressions_files_and_hidden_rows(orm):
    from django.core.files.base import ContentFile
    from django.db.models.functions import Upper
    from django.utils.translation import gettext_lazy

    class Tags(models.TextField):
        def get_prep_value(self, value):
            return ",".join(value) if isinstance(value, list) else value

    class Visible(models.Manager):
        def get_queryset(self):
            return super().get_queryset().none()

    class Note(models.Model):
        id = models.IntegerField(primary_key=True)
        tags = Tags(default="")
        title = models.CharField(max_length=9)
        file = models.FileField()
        data = models.JSONField(default=dict)
        day = models.DateField(null=True)
        done = models.BooleanField(null=True)
        objects = Visible()

        class Meta:
            app_label = "shop"

    with connections["default"].schema_editor() as editor:
        editor.create_model(Note)
    orm.Note = Note
    null = models.Value(None, models.JSONField())
    first = [
        Note(id=1, tags=["a", "b"], file="a.txt", data=null),
        {"pk": 2, "title": Upper(models.Value("x"))},
    ]
    first[1] |= {"day": "2026-01-02T03:00:00Z", "done": "false"}  # still the 1st in New York
    assert orm.send(first, "Note") == []
    assert list(Note._base_manager.filter(pk=2).values_list("day", "done")) == [(date(2026, 1, 1), False)]
    assert orm.send([{"id": 1, "title": gettext_lazy("Yes")}], "Note", key="pk", on_conflict="update") == []
    assert orm.db.rows("id, tags, title, file, data", "shop_note") == [
        (1, "a,b", "Yes", "a.txt", "null"),
        (2, "", "X", "", "{}"),
    ]
    with pytest.raises(ValueError, match="not in storage yet"):
        orm.sink("Note").snapshot(Note(file=ContentFile(b"", "b.txt")))


@on(*DJANGO)
def test_an_address_is_checked_on_every_database(orm):
    attributes = {"__module__": __name__, "Meta": type("Meta", (), {"app_label": f"on_{orm.database}"})}
    attributes |= {"id": models.AutoField(primary_key=True), "ip": models.GenericIPAddressField(null=True)}
    orm.Visit = type("Visit", (models.Model,), attributes)
    with connections["default"].schema_editor() as editor:
        editor.create_model(orm.Visit)
    [letter] = orm.send([{"ip": ip} for ip in ("0::01", "10.0.0.1, 10.0.0.2", "")], "Visit")
    assert 'column "ip"' in letter.error
    assert list(orm.Visit.objects.order_by("id").values_list("ip", flat=True)) == ["::1", None]


@sqlite
def test_a_routed_model_has_a_ledger_though_the_default_database_is_empty(orm, monkeypatch):
    router = types.SimpleNamespace(db_for_write=lambda model: "shop")
    monkeypatch.setitem(connections.settings, "shop", connections.settings["default"])
    monkeypatch.setitem(connections.settings, "default", connections.configure_settings({})["default"])
    connections.close_all()
    del connections["default"]
    with override_settings(DATABASE_ROUTERS=[router]):
        sink = orm.sink()
        for _ in range(2):
            sink(numbered([{"n": 1}]))
    del connections["shop"]
    assert orm.db.rows("n") == [(1,)]


@on("django-mariadb")
def test_an_inline_write_does_not_commit_the_block_that_it_is_in(orm):
    with InlineBatchers(), suppress(KeyError), transaction.atomic():
        orm.Owner.objects.create()
        Batcher(orm.sink()).put({"n": 1})
        assert orm.column("n") == [1]
        raise KeyError
    assert orm.Owner.objects.count() == 0


@sqlite
def test_rows_are_committed_though_the_settings_turn_autocommit_off(orm):
    orm.configure(AUTOCOMMIT=False)
    connections["default"].ensure_connection()
    orm.sink()(numbered([{"n": 1}]))
    assert orm.db.rows("n") == [(1,)]


@sqlite
def test_inside_a_function_sinks_transaction_the_ledger_still_counts(orm):
    sink = orm.sink()
    for commits in (False, True, True):
        with transaction.atomic():
            sink(numbered([{"n": 1}]))
            transaction.set_rollback(not commits)
        assert orm.db.rows("n") == [(1,)] * commits


def others(orm):
    query = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    return len(orm.db.sql(query))


@on("django-postgres")
def test_connections_last_as_conn_max_age_says_and_keep_no_queries(orm):
    orm.configure(CONN_MAX_AGE=0)
    orm.sink()(numbered([{}]))
    wait_until(lambda: others(orm) == 0)
    orm.configure(CONN_MAX_AGE=None)
    with override_settings(DEBUG=True), Batcher(sink := orm.sink(), concurrency=2) as batcher:
        batcher.write({})
        assert others(orm) >= 1
        with sink._sessions.borrow() as session:
            assert session.backend.connection.queries == []
    wait_until(lambda: others(orm) == 0)


@on("django-postgres")
def test_the_applications_pool_is_not_opened(orm, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg_pool", None)  # so that opening it would fail
    orm.configure(OPTIONS={"pool": True, "sslmode": "disable"})
    orm.sink()(numbered([{"n": 1}]))
    assert orm.db.rows("n") == [(1,)]


@on("django-postgres")
def test_a_role_that_cannot_make_the_ledger_is_told_what_to_do(orm):
    orm.db.add_user("secret")
    orm.db.grant("ALL", "events")
    orm.configure(USER="app", PASSWORD="secret")
    with pytest.raises(Exception, match=r"ledger=False.*CREATE TABLE IF NOT EXISTS") as raised:
        orm.sink()(numbered([{"n": 1}]))
    orm.db.sql(str(raised.value).partition("has run: ")[2])
    orm.db.grant("SELECT, INSERT, UPDATE, DELETE", "forebay_ledger")
    orm.sink()(numbered([{"n": 1}]))
    assert orm.column("n") == [1]


@sqlite
def test_mistakes_are_named(orm):
    with pytest.raises(ValueError, match="give a model class"):
        DjangoModel(orm.Event())
    with pytest.raises(ValueError, match="choose from DATABASES: default"):
        DjangoModel(orm.Event, using="replica")


@on(*DJANGO)
def test_a_time_that_is_given_beats_auto_now_and_otherwise_it_is_that_of_the_put(orm):
    old, older = datetime(2020, 1, 2, tzinfo=UTC), datetime(2020, 1, 1, tzinfo=UTC)
    sink = orm.sink()
    put = sink.snapshot(orm.Event(slug="c", changed=old))  # as if it had been loaded
    sink([{"slug": "a", "made": old, "changed": old}, orm.Event(slug="b", made=old), put])
    assert orm.column("made") == [old, old, put["made"]]
    assert orm.column("changed")[::2] == [old, put["changed"]] != [old, old]

    upserts = [{"slug": "a", "n": 1, "changed": older}, {"slug": "b", "n": 2}, {"slug": "d", "n": 3}]
    assert orm.send(upserts, key="slug", on_conflict="update", newer="changed") == []
    assert orm.rows("n", "made")[:2] == [(None, old), (2, old)]
    assert orm.column("made")[3] > put["made"]
    assert orm.Event.objects.create(made=old).made > old  # the model itself is as it was


@on("django-sqlite", "django-postgres")
def test_a_stamped_model_with_relations_is_written_and_its_registry_is_left_alone(orm):
    from django.apps import apps

    fields = {
        "owner": models.OneToOneField(orm.Owner, models.CASCADE, primary_key=True, related_name="+"),
        "parent": models.ForeignKey("self", models.CASCADE, null=True),
        "seen": models.DateField(auto_now=True),
    }
    meta = type("Meta", (), {"app_label": f"on_{orm.database}"})
    orm.Profile = type("Profile", (models.Model,), {"__module__": __name__, "Meta": meta, **fields})
    with connections["default"].schema_editor() as editor:
        editor.create_model(orm.Profile)
    orm.db.sql("INSERT INTO owners (id) VALUES (1), (2)")
    for day in date(2020, 1, 1), date(2020, 1, 2):
        rows = [{"owner_id": id, "parent_id": 1, "seen": day} for id in (1, 2)]
        assert orm.send(rows, "Profile", key="pk", on_conflict="update") == []
        assert list(orm.Profile.objects.get(pk=1).profile_set.values_list("seen")) == [(day,), (day,)]
    assert not apps.all_models.get("forebay")


@pytest.mark.slow
@on("django-mariadb")
def test_a_silent_server_is_an_outage(orm, monkeypatch):
    monkeypatch.setattr("forebay.sinks.sql.django.backend._SILENT_SECONDS", 3)
    with Relay(orm.db.server.port) as relay:
        orm.configure(PORT=relay.port, CONN_MAX_AGE=None)
        sink = orm.sink()
        sink([{"n": 1}])
        relay.go_silent()
        with pytest.raises(Unavailable):
            sink([{"n": 2}])
    assert orm.db.rows("n") == [(1,)]


@on("django-postgres")
def test_only_the_sinks_own_connection_gets_time_limits_and_the_settings_overrule_them(orm):
    from django.db import connection

    from forebay.integrations.django import DjangoTransaction

    orm.configure(OPTIONS={"sslmode": "disable", "keepalives_idle": 7})
    seen = {}
    with closing(
        DjangoTransaction(lambda _: seen.update(connection.get_connection_params()), name="n")
    ) as sink:
        sink([1])
    assert (seen["tcp_user_timeout"], seen["keepalives_idle"]) == (60_000, 7)
    assert "tcp_user_timeout" not in connection.get_connection_params()
