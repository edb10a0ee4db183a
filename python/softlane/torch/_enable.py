"""Pickles of format version 1 look for `CallCounts` here."""

from softlane.torch import CallCounts

__all__ = ["CallCounts"]
