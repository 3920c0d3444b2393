site_name: lit_sft
strict: true  # a broken link or anchor fails the build
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/site_pages.py]
watch: [README.md, README.zh.md, CHANGELOG.md]

theme:
  name: material
  font: false  # readers in China cannot reach Google Fonts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
plugins:
  - search:
      # jieba puts a zero-width space between Chinese words.
      separator: '[\s\u200b\-.,:()/]+'
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, also for Chinese headings
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: README.md
  - Tutorials:
      - tutorials/headlines.md
      - tutorials/classify.md
      - tutorials/chatbot.md
      - tutorials/reward.md
      - tutorials/scale-up.md
  - 中文:
      - 简介: README.zh.md
      - tutorials/headlines.zh.md
      - tutorials/scale-up.zh.md
  - Data:
      - data.md
      - conversations.md
  - Training:
      - configuration.md
      - defaults.md
      - tune.md
      - models.md
      - quantization.md
      - full-finetuning.md
      - preferences.md
      - grpo.md
      - distillation.md
      - runs.md
      - python.md
      - llama-factory.md
  - Hardware:
      - strategies.md
      - planning.md
      - memory.md
      - gpus.md
  - Using the result:
      - scores.md
      - comparing.md
      - serving.md
      - structured-output.md
      - export.md
  - Measurements:
      - performance.md
      - experiments.md
  - Project:
      - glossary.md
      - architecture.md
      - CHANGELOG.md
