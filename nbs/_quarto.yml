# The site that `make docs` builds. It loads no font or script from anywhere else.
project:
  type: website

format:
  html:
    toc: true
    html-math-method: mathml

website:
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
