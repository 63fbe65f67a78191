"""Django, configured in this process. Its default database is whichever the current test uses."""

import uuid

import django
from django.conf import settings
from django.db import connections, models
from django.utils import timezone

from tests import needs
from tests.orm.support import BaseOrm

settings.configure(USE_TZ=True, TIME_ZONE="America/New_York", ALLOWED_HOSTS=["testserver"], SECRET_KEY="x")
django.setup()


class Model(models.Model):
    id = models.AutoField(primary_key=True)

    class Meta:
        abstract = True
        app_label = "shop"


class Owner(Model):
    class Meta(Model.Meta):
        db_table = "owners"


class Event(Model):
    n = models.IntegerField(null=True)
    slug = models.CharField(max_length=10, unique=True, null=True)
    owner = models.ForeignKey(Owner, models.CASCADE, null=True)
    at = models.DateTimeField(default=timezone.now)
    made = models.DateTimeField(auto_now_add=True, null=True)
    changed = models.DateTimeField(auto_now=True)
    state = models.CharField(
        max_length=10, **{"db_default" if django.VERSION >= (5, 0) else "default": "new"}
    )
    text = models.TextField(null=True)
    data = models.JSONField(null=True)
    score = models.FloatField(null=True)
    price = models.DecimalField(max_digits=5, decimal_places=2, null=True)

    class Meta(Model.Meta):
        db_table = "events"


class Tally(Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    page = models.CharField(max_length=10)
    day = models.IntegerField(default=1)
    size = models.IntegerField()
    hits = models.IntegerField(default=100, null=True)
    version = models.IntegerField(null=True)

    class Meta(Model.Meta):
        db_table = "tallies"
        constraints = (models.UniqueConstraint(fields=["page", "day"], name="one_a_day"),)


class Orm(BaseOrm):
    library = "django"
    Owner, Event, Tally = Owner, Event, Tally

    def __init__(self, database, db):
        self.database, self.db, self.sinks = database, db, []
        self.configure()
        with connections["default"].schema_editor() as editor:
            for model in (Owner, Event, Tally):
                editor.create_model(model)

    def configure(self, **changes):
        if self.database == "sqlite":
            given = {"ENGINE": "django.db.backends.sqlite3", "NAME": self.db.path}
        else:
            if self.database == "postgres":
                given = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
                given["OPTIONS"] = {"sslmode": "disable"}
            else:
                needs.module("pymysql").install_as_MySQLdb()
                given = {"ENGINE": "django.db.backends.mysql", "NAME": "test", "USER": "root"}
                given["OPTIONS"] = {"ssl_disabled": True, "charset": "utf8mb4"}  # the default from Django 5.2
            given |= {"HOST": self.db.server.host, "PORT": self.db.server.port}
        connections.close_all()
        connections.settings.update(connections.configure_settings({"default": given | changes}))
        connections["default"] = connections.create_connection("default")

    def use_port(self, port):
        self.configure(PORT=port)

    def sink(self, model="Event", **options):
        from forebay.integrations.django import DjangoModel

        self.sinks.append(DjangoModel(getattr(self, model), **options))
        return self.sinks[-1]

    def rows(self, *names, model="Event"):
        order = ("id",) if model == "Event" else ("page", "day")
        return list(getattr(self, model).objects.order_by(*order).values_list(*names))

    def close(self):
        for sink in self.sinks:
            sink.close()
        connections.close_all()
