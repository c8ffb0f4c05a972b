"""Facts and the embedder in each framework's types."""

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import TextNode

from benchmarks.speed.inputs import embed_text, format_fact


class LangChainWordEmbeddings(Embeddings):
    def embed_query(self, text):
        return embed_text(text)

    def embed_documents(self, texts):
        return list(map(embed_text, texts))


class LlamaIndexWordEmbedding(BaseEmbedding):
    def _get_text_embedding(self, text):
        return embed_text(text)

    def _get_query_embedding(self, query):
        return embed_text(query)

    async def _aget_query_embedding(self, query):
        return embed_text(query)


def to_documents(rows):
    return [Document(format_fact(fact), metadata=fact) for fact in rows]


def to_nodes(rows):
    return [TextNode(text=format_fact(fact), metadata=fact) for fact in rows]


def build_index(rows, store=None):
    embedded = [
        TextNode(text=format_fact(fact), metadata=fact, embedding=embed_text(format_fact(fact)))
        for fact in rows
    ]
    storage = StorageContext.from_defaults(vector_store=store)
    return VectorStoreIndex(embedded, storage_context=storage, embed_model=LlamaIndexWordEmbedding())
