from django.db import models
from django.utils import timezone


class Member(models.Model):
    name = models.CharField(max_length=100, unique=True)


class PageView(models.Model):
    path = models.CharField(max_length=200)
    member = models.ForeignKey(Member, models.SET_NULL, null=True)
    at = models.DateTimeField(default=timezone.now)  # the time of the put


class DailyCount(models.Model):
    path = models.CharField(max_length=200)
    day = models.DateField(default=timezone.localdate)
    count = models.IntegerField()

    class Meta:
        constraints = (models.UniqueConstraint(fields=["path", "day"], name="one_count_a_day"),)
