"""Parsing of facts: file readers, the schema, timestamps, the fact table and timelines."""
