"""Runs one question through any guarded interface of either framework. Only the model is scripted.

A reply is a text, a function from the prompt to a text, or a `ToolCall`. Agents run a search first.
"""

import json
from dataclasses import dataclass, field

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, create_retriever_tool
from llama_index.core.agent.workflow import AgentStream, AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.tools import FunctionTool, RetrieverTool

import perishable_langchain as lc
import perishable_llamaindex as li
from support import langchain_apps, llamaindex_apps

CHAINS = ["invoke", "ainvoke", "stream", "astream"]
ENGINES = ["query", "aquery", "query stream", "aquery stream", "chat", "astream_chat"]
AGENTS = ["middleware", "async middleware", "FunctionAgent", "ReActAgent", "AgentWorkflow"]
INTERFACES = [*CHAINS, *ENGINES, *AGENTS]


@dataclass
class ToolCall:
    name: str
    arguments: dict


@dataclass
class GuardedApp:
    """`tools` are plain functions. `prompts` and `verdicts` accumulate over the runs."""

    interface: str
    facts: list
    freshness: object
    replies: list
    options: dict = field(default_factory=dict)
    tools: list = field(default_factory=list)
    k: int = 2

    def __post_init__(self):
        self.prompts, self.verdicts = [], []
        self.options = {"on_verdict": self.verdicts.append} | self.options
        is_langchain = self.interface in CHAINS or "middleware" in self.interface
        self._guarded = self._build_langchain() if is_langchain else self._build_llamaindex()
        self._run = self._run_langchain if is_langchain else self._run_llamaindex

    async def run(self, question):
        """Return the answer. `streamed` is then the text of the final message's tokens, if it streams."""
        self.streamed = None
        search = [ToolCall("search", {"input": question})] * (self.interface in AGENTS)
        self._pending_replies = [*search, *self.replies]
        return await self._run(question)

    def _get_reply(self, prompt):
        self.prompts.append(prompt)
        reply = self._pending_replies.pop(0) if self._pending_replies[1:] else self._pending_replies[0]
        return reply(prompt) if callable(reply) else reply

    def _build_langchain(self):
        def generate_reply(messages):
            reply = self._get_reply("\n".join(message.text for message in messages))
            if isinstance(reply, str):
                return reply
            arguments = {"query": reply.arguments["input"]} if reply.name == "search" else reply.arguments
            return AIMessage(
                "", tool_calls=[{"name": reply.name, "args": arguments, "id": str(len(self.prompts))}]
            )

        model = langchain_apps.ScriptedModel(reply=generate_reply)
        retriever = langchain_apps.make_retriever(*self.facts, freshness=self.freshness, k=self.k)
        if self.interface in CHAINS:
            return lc.guard(langchain_apps.make_text_chain(retriever, model), **self.options)
        tools = [StructuredTool.from_function(tool, description="A tool.") for tool in self.tools]
        tools.append(create_retriever_tool(retriever, "search", "Search."))
        return create_agent(model, tools, middleware=[lc.FreshnessMiddleware(self.freshness, **self.options)])

    async def _run_langchain(self, question):
        guarded = self._guarded
        match self.interface:
            case "invoke":
                return guarded.invoke(question)
            case "ainvoke":
                return await guarded.ainvoke(question)
            case "stream":
                return "".join(guarded.stream(question))
            case "astream":
                return "".join([chunk async for chunk in guarded.astream(question)])
            case "middleware":
                events = list(guarded.stream({"messages": [question]}, stream_mode=["messages", "values"]))
            case _:
                stream = guarded.astream({"messages": [question]}, stream_mode=["messages", "values"])
                events = [event async for event in stream]
        messages = [data[0] for mode, data in events if mode == "messages"]
        self.streamed = "".join(message.text for message in messages if message.type != "tool")
        return events[-1][1]["messages"][-1].text

    def _build_llamaindex(self):
        def generate_reply(prompt):
            reply = self._get_reply(prompt)
            if self.interface != "ReActAgent":
                return (
                    reply
                    if isinstance(reply, str)
                    else llamaindex_apps.make_tool_call(reply.name, **reply.arguments)
                )
            if isinstance(reply, str):
                return f"Thought: I can answer.\nAnswer: {reply}"
            return f"Thought: Next.\nAction: {reply.name}\nAction Input: {json.dumps(reply.arguments)}"

        llm = llamaindex_apps.ScriptedLLM(generate_reply)
        retriever = llamaindex_apps.make_retriever(self.facts, self.freshness, self.k)
        if "chat" in self.interface:
            return li.guard(ContextChatEngine.from_defaults(retriever, llm=llm), **self.options)
        if self.interface in ENGINES:
            engine = llamaindex_apps.make_engine(llm, retriever, streaming="stream" in self.interface)
            return li.guard(engine, **self.options)
        tools = [
            RetrieverTool.from_defaults(retriever, name="search"),
            *map(FunctionTool.from_defaults, self.tools),
        ]
        agent_type = ReActAgent if self.interface == "ReActAgent" else FunctionAgent
        agent = li.guard(agent_type(llm=llm, tools=tools), **self.options)
        return AgentWorkflow([agent]) if self.interface == "AgentWorkflow" else agent

    async def _run_llamaindex(self, question):
        guarded = self._guarded
        match self.interface:
            case "query" | "query stream":
                return str(guarded.query(question))
            case "aquery":
                return str(await guarded.aquery(question))
            case "aquery stream":
                return str(await (await guarded.aquery(question)).get_response())
            case "chat":
                return str(guarded.chat(question))
            case "astream_chat":
                response = await guarded.astream_chat(question)
                return "".join([token async for token in response.async_response_gen()])
        handler = guarded.run(question)
        deltas = [event.delta async for event in handler.stream_events() if isinstance(event, AgentStream)]
        self.streamed = "".join(deltas)
        return str(await handler)
