from django.core.wsgi import get_wsgi_application

application = get_wsgi_application()

from page_views.batchers import daily_counts, page_views  # noqa: E402 - models need Django to be set up

# What a killed worker left is written now, and not at the first request.
page_views.start()
daily_counts.start()
