"""Store search and ranking: relevance selects the concept, and time selects its version."""
