site_name: pyloader
site_dir: build/manual
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks: [scripts/manual.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            members: false
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Start:
      - index.md
      - installing.md
      - recipes.md
      - migrating.md
  - Guides:
      - own-code.md
      - prefetching.md
      - reading.md
      - elastic.md
      - in-place.md
      - files.md
      - other-data.md
      - writing.md
      - converting.md
      - remote.md
      - views.md
      - images.md
      - augmentation.md
      - video-and-audio.md
      - language-models.md
      - streams.md
      - tables.md
      - windows.md
      - lerobot.md
      - buckets.md
      - accumulation.md
      - frameworks.md
      - tuning.md
  - Reference:
      - api.md
      - api-transforms.md
      - command-line.md
      - limits.md
      - performance.md
      - format.md
      - architecture.md
      - contributing.md
