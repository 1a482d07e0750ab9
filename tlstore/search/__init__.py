"""Full-text search: the query, the index, and the text that both see."""
