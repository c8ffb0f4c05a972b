"""Every use of a private LlamaIndex name. Each is covered by a contract test."""
