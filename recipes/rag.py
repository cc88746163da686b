"""Answer a question from a few passages with LangChain: retrieve, rerank and generate.

Serve rag.yaml, install langchain-openai, and run `python rag.py "YOUR QUESTION"`.
"""

import os
import sys

import httpx
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import SecretStr

BASE_URL = os.environ.get("FMA_URL", "http://127.0.0.1:8000") + "/v1"
API_KEY = SecretStr(os.environ.get("FMA_API_KEY", "none"))
PASSAGES = [
    "The Larkspur ferry leaves from pier 4, and the crossing takes forty minutes.",
    "A ticket for the Larkspur ferry costs nine euros, and children travel free.",
    "The captain of the Larkspur ferry is Ingrid Halvorsen.",
    "The harbour museum is closed on Mondays.",
    "The lighthouse was built in 1887 and is painted green.",
    "The night bus to the harbour runs every half hour.",
]


def rerank(question: str, passages: list[str]) -> str:
    """Return the passage that best answers the question. OpenAI's API has no route for this."""
    response = httpx.post(
        f"{BASE_URL}/rerank",
        headers={"Authorization": f"Bearer {API_KEY.get_secret_value()}"},
        json={"model": "reranker", "query": question, "documents": passages, "top_n": 1},
        timeout=600,  # The first request waits for the model's download and start.
    )
    [best] = response.raise_for_status().json()["results"]
    return passages[int(best["index"])]


def main(question: str) -> None:
    # By default, LangChain would send the token ids of OpenAI's tokenizer in place of the text.
    embeddings = OpenAIEmbeddings(
        model="embedder", base_url=BASE_URL, api_key=API_KEY, check_embedding_ctx_length=False
    )
    retriever = InMemoryVectorStore.from_texts(PASSAGES, embeddings).as_retriever(
        search_kwargs={"k": 3}
    )
    passage = rerank(question, [found.page_content for found in retriever.invoke(question)])
    print("Passage:", passage)

    prompt = ChatPromptTemplate([("user", "{passage}\n\nAnswer in one sentence: {question}")])
    chat = ChatOpenAI(
        model="chat", base_url=BASE_URL, api_key=API_KEY, temperature=0, max_completion_tokens=60
    )
    chain = prompt | chat | StrOutputParser()
    print("Answer:", chain.invoke({"passage": passage, "question": question}))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "Who is the captain of the ferry?")
