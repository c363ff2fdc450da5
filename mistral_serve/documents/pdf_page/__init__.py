"""A PDF's page as a reader sees it. These modules run in the process of `pdf_worker`, and in no other."""
