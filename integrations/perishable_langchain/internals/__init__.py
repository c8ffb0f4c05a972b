"""Every use of a private LangChain or LangGraph name. Each is covered by a contract test."""
