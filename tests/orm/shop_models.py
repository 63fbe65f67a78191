"""Django's models of the tables in `shop`."""

from django.db import connections, models

from tests import needs
from tests.orm import with_django  # noqa: F401 - it configures Django


def number(**options):
    return models.IntegerField(**{"null": not options} | options)


def text(length=9):
    return models.CharField(max_length=length, null=True)


def model(table, unique_together=(), **fields):
    meta = type("Meta", (), {"app_label": "stock", "db_table": table, "unique_together": unique_together})
    return type(table.title(), (models.Model,), {"__module__": __name__, "Meta": meta, **fields})


Orders = model("orders", id=number(primary_key=True), state=text(), version=number())
MODELS = {
    "counters": model(
        "counters",
        [("page", "country")],
        id=models.AutoField(primary_key=True),
        page=text(),
        country=text(),
        n=models.BigIntegerField(null=True),
        at=number(),
        stamp=text(40),
    ),
    "orders": Orders,
    "parts": model(
        "parts", id=number(primary_key=True), order=models.ForeignKey(Orders, models.DO_NOTHING), qty=number()
    ),
    "events": model("events", id=number(primary_key=True), tenant=number(null=False)),
    "totals": model("totals", tenant=number(primary_key=True), calls=number()),
}


def configure(vendor, url):
    given = {"ENGINE": f"django.db.backends.{vendor}", "NAME": url.path[1:]}
    if vendor == "sqlite":
        given["ENGINE"] += "3"
    else:
        given |= {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "CONN_MAX_AGE": None}
        given["OPTIONS"] = {"ssl_disabled": True} if vendor == "mysql" else {"sslmode": "disable"}
    if vendor == "mysql":
        needs.module("pymysql").install_as_MySQLdb()
    connections.close_all()
    connections.settings.update(connections.configure_settings({"default": given}))
    connections["default"] = connections.create_connection("default")
