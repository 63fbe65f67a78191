"""A Flask service that audits every request. The record is on disk before the request is served.

    gunicorn --pythonpath examples --workers 3 audit_log:app
    curl -X POST localhost:8000/orders/7/refund
    curl localhost:8000/metrics
    forebay top audit-spool

Kill a worker with -9, and another takes over its records. Each is written to audit.db exactly once.
"""

from datetime import UTC, datetime

from flask import Flask, request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from forebay import Batcher
from forebay.integrations.prometheus import Collector
from forebay.integrations.wsgi import Backpressure
from forebay.sinks import SQLite

audit = Batcher(
    SQLite("audit.db", "audit", create=True), name="audit", dir="audit-spool", overflow="spill", put_timeout=1
)
audit.start()  # so that what an earlier run left is written now, and not at the first request
Collector(audit)

app = Flask(__name__)
app.wsgi_app = Backpressure(app.wsgi_app)  # a request that cannot be audited gets 429, and is not served


@app.before_request
def record_request():
    if request.endpoint != "metrics":
        audit.put(
            {
                "at": datetime.now(UTC),
                "client": request.remote_addr,
                "method": request.method,
                "path": request.path,
            }
        )


@app.post("/orders/<int:order>/refund")
def refund(order):
    return {"refunded": order}


@app.get("/metrics")
def metrics():
    return generate_latest(), {"Content-Type": CONTENT_TYPE_LATEST}
