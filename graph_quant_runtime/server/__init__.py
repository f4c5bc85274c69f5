"""A server of chat, embeddings and reranking, with the interface of OpenAI's."""
