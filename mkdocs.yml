# The API reference, made from the docstrings: `make docs` writes it to site/index.html.
site_name: stepstream
docs_dir: docs/api
site_dir: site
use_directory_urls: false  # so that its links work from a disk
theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
validation:
  anchors: warn
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [proto, workers, service]
          options:
            preload_modules: [stepstream_proto, stepstream_workers]
            heading_level: 2
            members_order: source
            filters: ["!^_"]
            show_root_heading: true
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            signature_crossrefs: true
            show_source: false
            show_bases: false
