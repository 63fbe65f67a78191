from forebay import Batcher
from forebay.integrations.django import DjangoModel
from page_views.models import DailyCount, PageView

page_views = Batcher(DjangoModel(PageView), dir="spool/page-views", overflow="spill")
daily_counts = Batcher(
    DjangoModel(DailyCount, key=("path", "day"), on_conflict="update", add="count"),
    dir="spool/daily-counts",
    overflow="spill",
)
