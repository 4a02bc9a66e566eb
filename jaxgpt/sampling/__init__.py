"""Picking tokens and generating text. Nothing here touches a file or prints."""
