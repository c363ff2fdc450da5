"""A PDF's page as a reader sees it. These modules run in worker processes, and in no other."""
