"""Invoices, caps and storage go by the calendar month in UTC."""

from datetime import UTC, datetime, timedelta


def start_of(moment: datetime) -> datetime:
    """Return the first instant of the moment's month, in UTC."""
    return moment.astimezone(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def end_of(moment: datetime) -> datetime:
    """Return the first instant of the month after the moment's, in UTC."""
    return start_of(start_of(moment) + timedelta(days=32))
