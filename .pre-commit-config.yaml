# The hooks use the tools that `make test` installs in .venv, so they have the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^swift_ext/
        pass_filenames: false
      - id: import-linter
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^swift_ext/
        pass_filenames: false
