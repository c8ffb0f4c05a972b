"""Each engine's metrics, filters and limits, which both frameworks' connectors share.

A module that imports its engine's client is itself imported only when a store of that engine is used.
"""
