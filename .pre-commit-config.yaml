# The checks of `make lint`, with the tools that it installs in .venv. Turn them on with `pre-commit install`.
# Earlier releases wrote the files in tests/stored, and nothing may change them.
exclude: ^tests/stored/
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --check --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(agriseg_(tf|cli)/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: lint-imports
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(agriseg_(tf|cli)/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format --dry-run --Werror
        language: system
        files: ^(custom_ops|examples)/.*\.(h|c|cc)$
