"""One small RAG app per framework, with a common interface. Only the language model is scripted."""

import asyncio
import math
from dataclasses import dataclass

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import SimpleChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.query_engine import CustomQueryEngine, RetrieverQueryEngine
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters

import perishable_langchain as lc
import perishable_llamaindex as li

QUESTION = "What do we know?"


@dataclass
class Hit:
    text: str
    metadata: dict

    def __getattr__(self, name):
        return self.metadata["freshness"][name]


@dataclass
class Answer:
    text: str
    verdict: object
    prompt: str


def make_vector(similarity):
    """Every question is [1, 0], so this has the given cosine with it."""
    return [similarity, math.sqrt(1 - similarity**2)]


class FixedEmbeddings(Embeddings):
    def __init__(self, similarities):
        self.similarities = similarities

    def embed_documents(self, texts):
        return [make_vector(similarity) for similarity in self.similarities]

    def embed_query(self, text):
        return make_vector(1)


class ScriptedChat(SimpleChatModel):
    reply: str
    prompts: list

    @property
    def _llm_type(self):
        return "scripted"

    def _call(self, messages, *args, **kwargs):
        self.prompts.append(messages[-1].content)
        return self.reply


class LangChainApp:
    def __init__(self, records, freshness, asynchronous):
        self.freshness, self.asynchronous = freshness, asynchronous
        self.store = InMemoryVectorStore(FixedEmbeddings([similarity for _, similarity, _ in records]))
        self.store.add_documents([Document(text, metadata=metadata) for text, _, metadata in records])

    def dump_store(self):
        return repr(self.store.store)

    def retrieve_hits(self, question=QUESTION, as_of=None, **options):
        found = self._run(self._make_retriever(**options), question, as_of=as_of)
        return [Hit(item.page_content, item.metadata) for item in found]

    def rerank_records(self, records):
        """Through the compressor, with the scores that some store gave."""
        documents = [
            Document(text, metadata=keys | {"relevance_score": score}) for text, score, keys in records
        ]
        found = lc.FreshnessCompressor(freshness=self.freshness).compress_documents(documents, QUESTION)
        return [Hit(item.page_content, item.metadata) for item in found]

    def run_guard(self, reply, question=QUESTION, as_of=None, pipeline="fresh retriever", **options):
        plain = self.store.as_retriever(search_kwargs={"k": 20})
        compressor = lc.FreshnessCompressor(freshness=self.freshness)
        reverse = RunnableLambda(lambda hits: hits[::-1])
        context = {
            "fresh retriever": self._make_retriever(**options),
            "reranker after": self._make_retriever(**options) | reverse,
            "reranker before": plain | reverse | (lambda hits: compressor.compress_documents(hits, question)),
            "plain": plain,
            "store": RunnableLambda(self.store.similarity_search),
        }[pipeline]
        model, verdicts = ScriptedChat(reply=reply, prompts=[]), []
        prompt = ChatPromptTemplate.from_template("{context}\n\n{question}")
        inputs = {"context": context | lc.format_docs, "question": RunnablePassthrough()}
        chain = lc.guard(inputs | prompt | model | StrOutputParser(), on_verdict=verdicts.append)
        return Answer(self._run(chain, question, as_of=as_of), verdicts[0], model.prompts[-1])

    def _make_retriever(self, metadata_filter=None, **options):
        if metadata_filter:
            options["search_kwargs"] = {
                "filter": lambda document: metadata_filter.items() <= document.metadata.items()
            }
        return lc.FreshRetriever(vectorstore=self.store, freshness=self.freshness, **options)

    def _run(self, runnable, question, as_of):
        kwargs = {} if as_of is None else {"as_of": as_of}
        if self.asynchronous:
            return asyncio.run(runnable.ainvoke(question, **kwargs))
        return runnable.invoke(question, **kwargs)


class QuestionEmbedding(BaseEmbedding):
    def _get_query_embedding(self, query):
        return make_vector(1)

    async def _aget_query_embedding(self, query):
        return make_vector(1)

    def _get_text_embedding(self, text):
        raise AssertionError("nothing may be embedded again")


class ScriptedLLM(CustomLLM):
    reply: str
    prompts: list

    @property
    def metadata(self):
        return LLMMetadata(context_window=100_000)

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        self.prompts.append(prompt)
        return CompletionResponse(text=self.reply)

    def stream_complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError


class ReversingPostprocessor(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        return [NodeWithScore(node=item.node, score=-rank) for rank, item in enumerate(nodes[::-1])]


class DirectEngine(CustomQueryEngine):
    answer: object

    def custom_query(self, query_str):
        return self.answer()


class LlamaIndexApp:
    def __init__(self, records, freshness, asynchronous):
        self.freshness, self.asynchronous = freshness, asynchronous
        self.nodes = [
            TextNode(text=text, metadata=keys, embedding=make_vector(score)) for text, score, keys in records
        ]
        self.index = VectorStoreIndex(self.nodes, embed_model=QuestionEmbedding())

    def dump_store(self):
        hashes = [(node.hash, node.metadata) for node in (*self.nodes, *self.index.docstore.docs.values())]
        return repr((hashes, self.index.vector_store.data))

    def retrieve_hits(self, question=QUESTION, as_of=None, **options):
        retriever = self._make_retriever(**options)
        if self.asynchronous:
            found = asyncio.run(retriever.aretrieve(question, as_of=as_of))
        else:
            found = retriever.retrieve(question, as_of=as_of)
        return [Hit(item.text, item.metadata) for item in found]

    def rerank_records(self, records):
        nodes = [
            NodeWithScore(node=TextNode(text=text, metadata=keys), score=score)
            for text, score, keys in records
        ]
        found = li.FreshnessPostprocessor(freshness=self.freshness).postprocess_nodes(
            nodes, query_str=QUESTION
        )
        assert not any(math.isnan(item.score) for item in found)
        return [Hit(item.text, item.metadata) for item in found]

    def run_guard(self, reply, question=QUESTION, as_of=None, pipeline="fresh retriever", **options):
        model, verdicts = ScriptedLLM(reply=reply, prompts=[]), []
        plain = self.index.as_retriever(similarity_top_k=20)
        retriever, postprocessors = {
            "fresh retriever": (self._make_retriever(**options), []),
            "reranker after": (self._make_retriever(**options), [ReversingPostprocessor()]),
            "reranker before": (
                plain,
                [ReversingPostprocessor(), li.FreshnessPostprocessor(freshness=self.freshness)],
            ),
        }.get(pipeline, (plain, []))
        engine = RetrieverQueryEngine.from_args(retriever, llm=model, node_postprocessors=postprocessors)
        if pipeline == "store":
            engine = DirectEngine(answer=lambda: model.complete(str(self.index.docstore.docs)).text)
        engine = li.guard(engine, on_verdict=verdicts.append)
        if self.asynchronous:
            response = asyncio.run(engine.aquery(question, as_of=as_of))
        else:
            response = engine.query(question, as_of=as_of)
        return Answer(str(response), verdicts[0], "".join(model.prompts[-1:]))

    def _make_retriever(self, metadata_filter=None, **options):
        if metadata_filter:
            filters = [MetadataFilter(key=key, value=value) for key, value in metadata_filter.items()]
            options["search_kwargs"] = {"filters": MetadataFilters(filters=filters)}
        return li.FreshRetriever(self.index, freshness=self.freshness, **options)
