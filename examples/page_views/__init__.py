"""A Django site that records every page view, and a daily count for each page, without waiting for either.

    export PYTHONPATH=examples DJANGO_SETTINGS_MODULE=page_views.settings
    django-admin migrate --run-syncdb
    gunicorn --workers 3 page_views.wsgi
    curl localhost:8000/pages/about
    curl -X POST localhost:8000/signup/ada
    pytest examples/page_views

It uses SQLite, or PostgreSQL if PGDATABASE is set. Stop the database or kill a worker with -9, and each view
is still written exactly once.
"""
