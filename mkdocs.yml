site_name: cbns
site_description: Visual question answering that knows when it is wrong
theme:
  name: mkdocs
