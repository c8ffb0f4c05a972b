"""A graph of dated events, for event forecasting and multi-hop retrieval."""

from perishable.graph.event_graph import EventGraph

__all__ = ["EventGraph"]
