# `make docs` copies this into build/, with the pages and all that they link to, and builds it there.
site_name: covo-fsm
docs_dir: pages
site_dir: site
use_directory_urls: false # so that the site also opens from the disk

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

# Each entry is a pattern. A page of docs/ that fits none fails the build.
nav:
  - Start:
      - README.md
      - docs/tutorial.md
      - docs/coming-from.md
      - CHANGELOG.md
  - Guides:
      - Agents:
          - docs/agents.md
          - docs/tools.md
          - docs/output.md
          - docs/sessions.md
          - docs/approvals.md
      - Control:
          - docs/flows.md
          - docs/hooks.md
          - docs/extensions.md
      - Models:
          - docs/providers.md
          - docs/clouds.md
          - docs/cost.md
      - Test and see:
          - docs/testing.md
          - docs/proving.md
          - docs/diagrams.md
          - docs/tracing.md
          - docs/trace-page.md
          - docs/cli.md
      - Connect:
          - docs/ag-ui.md
          - docs/mcp.md
          - docs/django.md
          - docs/opentelemetry.md
      - In production:
          - docs/recovery.md
          - docs/scaling.md
          - docs/errors.md
  - Recipes:
      - docs/recipes/README.md
      - docs/recipes/*.md
  - Reference:
      - docs/reference/README.md
      - docs/reference/agent.md
      - docs/reference/tools.md
      - docs/reference/flows.md
      - docs/reference/*.md
  - Inside:
      - docs/machine.md
      - docs/storage.md
      - docs/performance.md
      - docs/architecture.md

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 4}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: [{name: mermaid, class: mermaid}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            extensions: [tests.manual.entries]
            docstring_section_style: list
            filters: ["!^_"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
